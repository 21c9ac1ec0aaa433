"""MCMC and variational inference, vectorized over many small data sets."""
