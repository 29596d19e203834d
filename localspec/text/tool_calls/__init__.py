"""Parses tool calls out of a reply as it streams."""
