"""One command per job: `python -m benchmarks.window`, and so on. See docs/concepts/benchmarks.md."""
