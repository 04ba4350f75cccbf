"""Metrics and charts, computed from detections and labels."""
