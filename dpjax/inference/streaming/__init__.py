"""Passes over chunked rows, and stochastic variational inference."""
