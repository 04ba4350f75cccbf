"""Data sets: `layout` finds the files, `formats` parses them, and `checks` validates them."""
