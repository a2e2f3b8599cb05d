"""Barriers and their passes, with the reductions and scans that are built on them."""
