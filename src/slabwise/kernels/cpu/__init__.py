"""Compiled loops. numba is imported on first use."""
