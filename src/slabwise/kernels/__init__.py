"""The inner loops, for the CPU and for devices."""
