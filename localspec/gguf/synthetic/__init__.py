"""Synthetic models: a published model's shapes, weight types and size, with zeros or seeded random weights."""
