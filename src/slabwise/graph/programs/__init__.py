"""Chains of element-wise calls, run by NumPy, through a table, or on a device."""
