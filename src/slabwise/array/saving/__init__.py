"""Saves an expression, or adds it to an array that is stored already."""
