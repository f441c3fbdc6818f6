"""The MMDetection interface: data samples in, losses or detections out."""
