"""Opens a Zarr array, and reads its chunks and shards."""
