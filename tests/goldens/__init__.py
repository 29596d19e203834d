"""Recorded replies of each family, drafter and back end, which a change that keeps the arithmetic must reproduce.

To record again: PYTHONPATH=tests python -m goldens [BACKEND...]
"""
