"""COCO average precision, panoptic quality, error analysis and the HTML report."""
