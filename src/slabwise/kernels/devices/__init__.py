"""Kernels for OpenCL and CUDA from one C source, and thin adapters that run them."""
