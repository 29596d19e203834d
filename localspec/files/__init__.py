"""Local files: atomic writes, locks, decoding and validation."""
