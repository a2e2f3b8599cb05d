"""One command per job: `python -m benchmarks.window`, and so on. The manual has the figures."""
