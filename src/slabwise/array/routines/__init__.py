"""NumPy's functions and indexing, each of which builds a lazy expression."""
