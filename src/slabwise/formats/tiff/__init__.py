"""TIFF, BigTIFF, OME-TIFF and ImageJ hyperstacks, through tifffile."""
