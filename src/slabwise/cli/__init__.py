"""The `slabwise` command."""
