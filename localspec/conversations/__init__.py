"""Saved conversations: what they hold, their files, and their export."""
