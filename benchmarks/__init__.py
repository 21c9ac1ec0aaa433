"""Speed, memory and quality compared with peers, in one run. See docs/concepts/benchmarks.md."""
