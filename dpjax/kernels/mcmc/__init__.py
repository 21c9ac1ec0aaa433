"""MCMC kernels and their moves."""
