"""MCMC and variational kernels for the hierarchical Dirichlet process."""
