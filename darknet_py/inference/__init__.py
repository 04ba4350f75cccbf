"""Inference: `Detector`, `Classifier`, `Detections`, tiling and saving results."""
