"""A cache on local disk, shared by processes, so that a slow source is read once."""
