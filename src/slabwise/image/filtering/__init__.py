"""SciPy's filters and morphology, and the user's own functions."""
