"""Writing a model in another format: .weights, .pt, ONNX and int8."""
