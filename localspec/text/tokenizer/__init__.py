"""Tokenizers, from a GGUF file's metadata."""
