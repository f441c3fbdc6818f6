"""Compatibility patches for the framework. No code outside this package patches another library."""
