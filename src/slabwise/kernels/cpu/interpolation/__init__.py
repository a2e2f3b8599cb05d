"""Kernels that put values on another grid."""
