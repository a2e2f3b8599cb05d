"""Serves arrays, groups and tables to browsers and Zarr clients, as they ask for them."""
