"""Initialization and move search for the hierarchical Dirichlet process."""
