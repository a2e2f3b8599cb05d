"""What belongs to the whole process: options, the memory budget, threads and counters."""
