"""The complete normal–inverse-Wishart model. The package docstring gives its equations."""

from dataclasses import dataclass

import jax

from dpjax.families.normal_wishart.collapsed import NormalWishartCollapsed
from dpjax.families.normal_wishart.component_scales import NormalWishartComponentScales
from dpjax.families.normal_wishart.predictive import NormalWishartPredictive


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NormalWishart(NormalWishartCollapsed, NormalWishartComponentScales, NormalWishartPredictive):
    """The component model of ``Gaussian`` and ``DiagonalGaussian``.

    ``NormalWishartLikelihood`` declares the fields. ``hyper`` is ψ, of shape (..., B, b).
    """
