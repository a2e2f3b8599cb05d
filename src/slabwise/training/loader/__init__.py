"""The `DataLoader`: the order of an epoch, its batches, and their way from the workers."""
