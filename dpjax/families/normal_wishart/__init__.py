"""The normal–inverse-Wishart model, over B independent blocks of b columns each.

In each block of a component,

    x ~ N(μ, Σ),    Σ ~ InverseWishart(ν, Ψ),    μ | Σ, κ ~ N(m, Σ / κ),    κ ~ p(κ).

A full covariance is one block of all the columns, and a diagonal covariance has one block per
column. κ takes one of J values and is summed out. Ψ is either fixed, or diag(ψ) with
ψ_j ~ Gamma(1, 1). The log-likelihood is averaged over a rounding error of diagonal covariance D.

Each module adds one group of methods to the class of the module that it imports:
``likelihood`` is the base of ``posterior``, which is the base of ``collapsed``, ``predictive`` and
``component_scales``. ``model`` combines the last three, and ``intervals`` extends it.
"""
