"""GGUF files: reading, writing, conversion from checkpoints, and synthetic models."""
