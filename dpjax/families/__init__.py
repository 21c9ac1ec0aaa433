"""Component families: the likelihood of one component, and the prior on its parameters.

``protocols.py`` defines what a family implements, and ``poisson.py`` is the template for a new one.
"""

from dpjax.families.categories import Bernoulli, Categorical
from dpjax.families.columns import Columns
from dpjax.families.custom import Custom
from dpjax.families.gaussian import DiagonalGaussian, Gaussian
from dpjax.families.location import GaussianLocation
from dpjax.families.multinomial import Multinomial
from dpjax.families.poisson import Poisson

__all__ = [
    "Bernoulli",
    "Categorical",
    "Columns",
    "Custom",
    "DiagonalGaussian",
    "Gaussian",
    "GaussianLocation",
    "Multinomial",
    "Poisson",
]
