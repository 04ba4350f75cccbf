"""Cfg parsing and editing, the typed layer graph, and the .weights format."""
