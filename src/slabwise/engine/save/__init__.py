"""Streams an expression into a writer, and resumes a save that was interrupted."""
