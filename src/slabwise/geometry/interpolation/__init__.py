"""Which samples an interpolation needs, and with which weights."""
