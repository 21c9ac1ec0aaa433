"""Synthetic data and exact posteriors that the tests and the benchmarks share."""
