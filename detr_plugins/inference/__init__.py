"""Inference with a trained model: prediction, evaluation, auto-labeling and explanation."""
