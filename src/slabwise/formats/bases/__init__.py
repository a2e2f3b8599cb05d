"""The readers and writers that several formats build on."""
