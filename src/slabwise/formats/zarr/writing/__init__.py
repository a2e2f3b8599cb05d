"""Writes Zarr arrays and OME-Zarr images, and changes stored ones."""
