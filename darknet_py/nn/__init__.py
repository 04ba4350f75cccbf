"""The graph as a PyTorch module, its loss, and the selection of device and precision."""
