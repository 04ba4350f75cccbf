"""General infrastructure: errors, files, threads, terminal output and process-wide settings."""
