"""What an array's axes mean, where its voxels lie, and how both follow an operation."""
