"""Scratch space: temporary folders, and the arrays that are kept in them."""
