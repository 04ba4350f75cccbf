"""One module for each loss, and their common terms."""
