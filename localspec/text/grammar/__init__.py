"""Holds a reply to a JSON schema or a tool choice, with llguidance."""
