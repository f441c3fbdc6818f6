"""Prediction sets, targets, and the one-to-one assignment of targets to queries."""
