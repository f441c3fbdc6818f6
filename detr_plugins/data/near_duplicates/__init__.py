"""Finding the images of a data set that are nearly equal."""
