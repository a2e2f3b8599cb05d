"""Patches for training, from subjects that may lie on a slow file system."""
