"""Stores and files behind URLs, through fsspec."""
