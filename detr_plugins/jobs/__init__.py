"""Resolving a config and the user's overrides into a job, before anything is built."""
