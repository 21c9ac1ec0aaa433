"""Distances between partitions, point estimates, and co-clustering."""
