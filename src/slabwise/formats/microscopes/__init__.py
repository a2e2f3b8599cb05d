"""The files that microscopes and their programs write."""
