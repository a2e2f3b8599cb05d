"""Regions, grids, index maps and space metadata. Pure: nothing here does I/O."""
