"""One command per job: `python -m benchmarks.window`, and so on. See docs/benchmarks.md."""
