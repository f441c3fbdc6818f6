"""Loading and augmenting training samples."""
