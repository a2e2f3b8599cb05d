"""PNG: single pictures, and series of them in a folder."""
