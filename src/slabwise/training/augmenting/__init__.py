"""Random changes to patches: where they are sampled, and then their intensities."""
