"""Drafters, and the policy that chooses among them."""
