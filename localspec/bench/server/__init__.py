"""Measures what the server adds to the engine, and whether it lasts."""
