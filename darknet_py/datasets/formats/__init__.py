"""One reader per label format. A reader returns boxes, and does not search for files."""
