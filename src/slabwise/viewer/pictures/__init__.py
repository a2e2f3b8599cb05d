"""Snapshots and movies, which are drawn without a display."""
