"""Tells which frames of a source that is still being written are whole."""
