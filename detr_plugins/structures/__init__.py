"""The basic types, in NumPy: annotations, detections, boxes and masks."""
