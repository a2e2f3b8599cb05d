"""Containers of several arrays: groups and plates."""
