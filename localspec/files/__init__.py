"""Local files: atomic writes and locks."""
