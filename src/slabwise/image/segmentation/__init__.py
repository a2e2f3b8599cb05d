"""Distances, peaks, and the watershed: from a mask to separate objects."""
