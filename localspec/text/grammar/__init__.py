"""Constrained decoding for a JSON schema or a tool choice, with llguidance."""
