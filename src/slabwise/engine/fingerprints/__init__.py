"""Names an expression's values, for the cache on disk and for resuming."""
