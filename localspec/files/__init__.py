"""Model files: GGUF, conversion, the catalogue and downloads."""
