"""Looking at arrays: napari, and pictures without a display."""
