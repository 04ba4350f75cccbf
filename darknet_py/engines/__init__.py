"""Inference from images to raw maps: the graph as ONNX, and the OpenVINO and torch engines."""
