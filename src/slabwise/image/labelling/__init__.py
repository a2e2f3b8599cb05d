"""Connected components, by runs and in blocks."""
