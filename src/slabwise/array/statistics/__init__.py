"""Statistics that take one or more passes over an array: counts, histograms and percentiles."""
