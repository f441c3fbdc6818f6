"""Finding the files of a data directory, and pairing images with labels."""
