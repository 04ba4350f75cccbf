"""Image and video I/O, resizing, drawing, and expansion of the SOURCE argument."""
