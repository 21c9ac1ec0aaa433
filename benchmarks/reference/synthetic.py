"""Simulated mixtures with known labels: those of ``dpjax simulate``."""

from dpjax.data.synthetic import simulate_gaussian_clusters

__all__ = ["simulate_gaussian_clusters"]
