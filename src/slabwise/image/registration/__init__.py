"""Finds where frames and tiles lie against each other, and fuses tiles into one array."""
