"""Shards programs over several cards."""
