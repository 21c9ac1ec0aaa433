"""Components that users define with NumPyro distributions.

    x ~ distribution(φ, fixed parameters),    φ_j ~ prior_j independently.

This module holds the specification and its validation. ``nonconjugate.py`` holds the model.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from dpjax.data.scaling import Scaling, create_identity_scaling
from dpjax.data.table import Support, Table, split_row_range
from dpjax.errors import InputError
from dpjax.families.nonconjugate import NonconjugateModel
from dpjax.families.parameters import (
    MIN_LOG_DENSITY,
    ParameterizedDistribution,
    get_support_bounds,
)

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

PRIOR_DRAW_COUNT, MAX_PARAMETER_COUNT = 256, 100
# A value is rejected if it is outside the support of every θ that is tested, at up to this many
# prior scales from the prior median.
MAX_PRIOR_DISTANCE = 40


class Custom:
    """Components with x ~ ``distribution(**parameters)``, each with its own parameters.

    Parameters
    ----------
    distribution : callable
        A NumPyro distribution class, or a function that returns a distribution. A univariate
        distribution applies to each column independently, and a multivariate one to whole rows.
    **parameters : numpyro.distributions.Distribution or array_like
        A continuous prior or a fixed value for each parameter, in the units of the data. With a
        univariate distribution, a parameter may have one entry per column.

    Raises
    ------
    InputError
        If ``distribution`` is an instance or is not callable, if no parameter has a prior, or if
        a prior is discrete.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> from dpjax.families import Custom
    >>> Custom(dist.StudentT, df=4.0, loc=dist.Normal(0, 10), scale=dist.LogNormal(0, 1))
    Custom(StudentT)
    """

    support: ClassVar[Support] = "real"

    def __init__(
        self,
        distribution: Callable[..., "Distribution"],
        /,
        **parameters: "Distribution | ArrayLike",
    ) -> None:
        from numpyro.distributions import Distribution

        if isinstance(distribution, Distribution) or not callable(distribution):
            raise InputError(
                "Custom's distribution must be a NumPyro class such as dist.StudentT, or a "
                f"function that returns a distribution, not {distribution!r}."
            )
        self.distribution = distribution
        self.priors = {
            name: value for name, value in parameters.items() if isinstance(value, Distribution)
        }
        self.fixed = {name: value for name, value in parameters.items() if name not in self.priors}
        if not self.priors:
            raise InputError(
                f"All of Custom's parameters {list(parameters)} are fixed. Give at least one of "
                "them a NumPyro prior."
            )
        for name, prior in self.priors.items():
            if prior.support.is_discrete:
                raise InputError(
                    f"The prior of {name!r} is discrete, but every method updates parameters with "
                    "gradients. Give it a continuous prior, or a fixed value."
                )

    def __repr__(self) -> str:
        return f"Custom({getattr(self.distribution, '__name__', 'function')})"

    def compute_scaling(self, table: Table) -> Scaling:
        """Leave the values unscaled. See ``Family.compute_scaling``."""
        return create_identity_scaling(table, self.support)

    def bind(self, scaling: Scaling, table: Table) -> NonconjugateModel:
        """Create the model, and check that its support contains the data. See ``Family.bind``."""
        if scaling.missing.max() == len(table.values):
            name = table.names[scaling.missing.argmax()]
            raise InputError(f"Column {name!r} is empty. Exclude it from the fit.")
        column_count = len(table.names)
        first_observed_rows = (table.values == table.values).argmax(0)
        row = table.values[first_observed_rows, np.arange(column_count)].astype(np.float64)
        with jax.enable_x64(True):
            try:
                likelihood = self._build_likelihood(row)
                uniforms = np.random.default_rng(0).random((PRIOR_DRAW_COUNT, 2))
                draws: np.ndarray = likelihood.map_batch(
                    ParameterizedDistribution.sample_prior, (PRIOR_DRAW_COUNT,), uniforms
                )
                first, second = map(likelihood.build_distribution, draws[:2])
            except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
                raise InputError(
                    f"Custom's parameters do not make a distribution of {column_count} columns, "
                    f"with priors that can be sampled: {error}"
                ) from error
            if first.shape() != row.shape or draws.shape[-1] > MAX_PARAMETER_COUNT:
                raise InputError(
                    f"Custom's distribution has shape {first.shape()} and {draws.shape[-1]} "
                    f"parameters; it must have shape () or {row.shape}, and at most "
                    f"{MAX_PARAMETER_COUNT} parameters."
                )
            lower, median, upper = np.quantile(draws, [0.16, 0.5, 0.84], axis=0)
            supports = jax.tree.leaves(first.support), jax.tree.leaves(second.support)
            model = NonconjugateModel(
                likelihood,
                center=median,
                scale=np.maximum(upper - lower, 1e-12) / 2,
                is_support_fixed=all(map(np.array_equal, *supports)),
            )
            _check_support(model, table)
        return model

    def _build_likelihood(self, default_values: np.ndarray) -> ParameterizedDistribution:
        fixed = {name: np.asarray(value) for name, value in self.fixed.items()}
        draw = {name: prior.sample(jax.random.key(0)) for name, prior in self.priors.items()}
        is_multivariate = bool(self.distribution(**fixed, **draw).event_shape)
        return ParameterizedDistribution(
            self.priors, dict(fixed), default_values, self.distribution, is_multivariate
        )


_compute_log_likelihood = jax.jit(ParameterizedDistribution.log_likelihood)


def _check_support(model: NonconjugateModel, table: Table) -> None:
    """Check that each value is in the support for some θ, and not on a fixed boundary."""
    likelihood, parameter_count = model.model, model.center.shape[1]
    distribution, offsets = likelihood.build_distribution(model.center), np.array([[-1], [1]])
    if not model.has_fixed_support:
        # Widening both bounds of a support may need parameters to move in opposite directions.
        identity = np.eye(parameter_count)
        directions = np.vstack([identity, 1 - 2 * identity, np.ones(parameter_count)])
        distances = -MAX_PRIOR_DISTANCE, -1, 0, 1, MAX_PRIOR_DISTANCE
        offsets = np.concatenate([distance * directions for distance in distances])
    thetas = model.center + offsets[:, None] * model.scale
    for row_slice in split_row_range(len(table.values), len(offsets) * len(table.names)):
        values = table.values[row_slice].astype(np.float64)
        terms = np.asarray(_compute_log_likelihood(likelihood, thetas[:, None], values.T))
        is_outside = abs(terms).min(0) >= -MIN_LOG_DENSITY
        if model.has_fixed_support and not (
            likelihood.is_multivariate or distribution.support.is_discrete
        ):
            lower, upper = map(np.asarray, get_support_bounds(distribution))
            is_outside |= (values == lower) | (values == upper)
        if is_outside.any():
            row_index, column_index = np.argwhere(is_outside)[0].tolist()
            location = table.format_location(row_index + row_slice.start, column_index)
            raise InputError(
                f"The value {values[row_index, column_index]:g} in {location} is not strictly "
                f"inside the support of {type(distribution).__name__}."
            )
