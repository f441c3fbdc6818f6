"""Inference engines for PyTorch models and ONNX files, and ONNX export."""
