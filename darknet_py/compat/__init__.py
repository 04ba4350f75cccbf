"""Compatibility layers for Darknet's command lines, darknet.py and cv2.dnn."""
