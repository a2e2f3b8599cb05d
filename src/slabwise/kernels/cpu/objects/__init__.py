"""Kernels that draw, find, split and measure objects."""
