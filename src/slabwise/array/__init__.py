"""The public Array, how it is opened, and NumPy's protocols."""
