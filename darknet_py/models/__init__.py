"""Resolution of a MODEL argument: its files, class names, downloads and run directory."""
