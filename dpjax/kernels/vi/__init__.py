"""Kernels for coordinate-ascent and stochastic variational inference."""
