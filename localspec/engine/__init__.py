"""Loaded models, and the loop that turns a request into events."""
