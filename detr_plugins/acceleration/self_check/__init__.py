"""Verifying an execution plan on the user's device and model, before anything relies on it."""
