"""Backbones that MMDetection lacks, and DPT's image classifier."""
