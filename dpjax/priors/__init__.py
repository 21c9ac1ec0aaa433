"""Priors on the mixture weights."""
