"""Kernels that read, decode, place and encode many chunks in one call."""
