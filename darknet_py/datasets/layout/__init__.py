"""Detection of a dataset's format and splits, and of each image's labels and class names."""
