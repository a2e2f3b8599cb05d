"""Kernels that compute each voxel from a window around it."""
