"""The Dirichlet process and related random processes, as pure functions of a JAX key.

Sizes are static and parameters may be traced, so the functions work under ``jit`` and ``vmap``.
``StickBreaking`` and ``ChineseRestaurant`` are NumPyro distributions, imported on first use.
"""

from typing import TYPE_CHECKING

from dpjax.processes.beta_processes import (
    bernoulli_process,
    beta_bernoulli_posterior,
    beta_negative_binomial_log_prob,
    beta_negative_binomial_posterior,
    beta_process,
    hierarchical_beta_process,
    negative_binomial_process,
)
from dpjax.processes.cluster_counts import (
    alpha_for_num_clusters,
    expected_num_clusters,
    num_clusters_pmf,
)
from dpjax.processes.features import (
    feature_paintbox,
    feature_paintbox_log_prob,
    indian_buffet,
    indian_buffet_log_prob,
)
from dpjax.processes.gamma_processes import (
    gamma_poisson_log_prob,
    gamma_poisson_posterior,
    gamma_process,
    poisson_process,
)
from dpjax.processes.graphs import exchangeable_graph, exchangeable_graph_log_prob
from dpjax.processes.hierarchies import (
    nested_dirichlet_process,
    nested_dirichlet_process_log_prob,
    restaurant_franchise,
    restaurant_franchise_log_prob,
)
from dpjax.processes.labeling import relabel
from dpjax.processes.measures import (
    RandomMeasure,
    cdf_band,
    dirichlet_process,
    dirichlet_process_posterior,
    posterior_cdf,
    ranked_dirichlet_process,
)
from dpjax.processes.mixtures import Mixture, restaurant_mixture, stick_mixture
from dpjax.processes.partitions import (
    chinese_restaurant,
    coagulate,
    coagulate_log_prob,
    fragment,
    fragment_log_prob,
    paintbox,
    partition_log_prob,
)
from dpjax.processes.polya_trees import (
    polya_tree,
    polya_tree_log_marginal,
    polya_tree_prior,
    polya_tree_update,
)
from dpjax.processes.sticks import log_stick_weights
from dpjax.processes.trees import (
    Tree,
    cut_tree,
    diffusion_tree,
    diffusion_tree_log_prob,
    kingman_coalescent,
    kingman_coalescent_log_prob,
)
from dpjax.processes.urns import blackwell_macqueen_urn, hoppe_urn, polya_urn, polya_urn_log_prob
from dpjax.processes.weights import (
    Weights,
    poisson_dirichlet,
    size_biased_permutation,
    stick_breaking,
    stick_breaking_log_prob,
    truncation_level,
)

if TYPE_CHECKING:
    from dpjax.processes.distributions import ChineseRestaurant as ChineseRestaurant
    from dpjax.processes.distributions import StickBreaking as StickBreaking

__all__ = [
    "Mixture",
    "RandomMeasure",
    "Tree",
    "Weights",
    "alpha_for_num_clusters",
    "bernoulli_process",
    "beta_bernoulli_posterior",
    "beta_negative_binomial_log_prob",
    "beta_negative_binomial_posterior",
    "beta_process",
    "blackwell_macqueen_urn",
    "cdf_band",
    "chinese_restaurant",
    "coagulate",
    "coagulate_log_prob",
    "cut_tree",
    "diffusion_tree",
    "diffusion_tree_log_prob",
    "dirichlet_process",
    "dirichlet_process_posterior",
    "exchangeable_graph",
    "exchangeable_graph_log_prob",
    "expected_num_clusters",
    "feature_paintbox",
    "feature_paintbox_log_prob",
    "fragment",
    "fragment_log_prob",
    "gamma_poisson_log_prob",
    "gamma_poisson_posterior",
    "gamma_process",
    "hierarchical_beta_process",
    "hoppe_urn",
    "indian_buffet",
    "indian_buffet_log_prob",
    "kingman_coalescent",
    "kingman_coalescent_log_prob",
    "log_stick_weights",
    "negative_binomial_process",
    "nested_dirichlet_process",
    "nested_dirichlet_process_log_prob",
    "num_clusters_pmf",
    "paintbox",
    "partition_log_prob",
    "poisson_dirichlet",
    "poisson_process",
    "polya_tree",
    "polya_tree_log_marginal",
    "polya_tree_prior",
    "polya_tree_update",
    "polya_urn",
    "polya_urn_log_prob",
    "posterior_cdf",
    "ranked_dirichlet_process",
    "relabel",
    "restaurant_franchise",
    "restaurant_franchise_log_prob",
    "restaurant_mixture",
    "size_biased_permutation",
    "stick_breaking",
    "stick_breaking_log_prob",
    "stick_mixture",
    "truncation_level",
]

_NUMPYRO_CLASS_NAMES = ("ChineseRestaurant", "StickBreaking")


def __getattr__(name: str) -> type:
    if name not in _NUMPYRO_CLASS_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dpjax.processes import distributions

    return getattr(distributions, name)
