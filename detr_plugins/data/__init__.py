"""Datasets and their splits. Training, metrics and check-data all read labels through this package."""
