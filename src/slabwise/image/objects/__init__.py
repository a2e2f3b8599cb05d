"""Balls, labels and their measurements."""
