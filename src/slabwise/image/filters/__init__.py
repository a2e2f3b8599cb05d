"""SciPy's filters and morphology."""
