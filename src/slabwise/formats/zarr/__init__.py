"""Zarr versions 2 and 3, and OME-Zarr on top of them."""
