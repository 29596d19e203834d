"""Turns text into screen lines."""
