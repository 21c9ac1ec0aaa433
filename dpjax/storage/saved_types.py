"""The classes that a saved file may instantiate, with their class and field names in the file.

The keys of these tables are the file format. To move or rename a class, change its ``class_path``.
To rename an attribute, change the value in ``field_names`` and keep the key. To add a field, also
give it an entry in ``defaults``, because existing files lack it.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class SavedType:
    """The mapping between one class and its saved form.

    A dataclass or a NamedTuple is restored by its constructor. Any other class is restored by
    setting its attributes, without a call to ``__init__``.

    Parameters
    ----------
    class_path : str
        ``"module:name"``, where ``module`` defines the class. It is imported on first use, so
        this package does not depend on the packages whose classes it stores.
    field_names : Mapping[str, str]
        The attribute name for each saved field name.
    defaults : Mapping[str, object]
        The value for each saved field name that older files lack.
    """

    class_path: str
    field_names: Mapping[str, str]
    defaults: Mapping[str, object] = field(default_factory=dict)

    def resolve_class(self) -> type:
        """Import and return the class at ``class_path``."""
        return pkgutil.resolve_name(self.class_path)


RESULT_TYPES: dict[str, SavedType] = {
    "Posterior": SavedType(
        "dpjax.posterior.result:Posterior",
        {
            "_source": "_representation",
            "_method": "_method",
            "_loss": "_loss",
            "_named": "_has_column_names",
            "_seed": "_seed",
            "labels": "component_labels",
            "certainty": "certainty",
            "clusters": "clusters",
            "_level": "_level",
            "_tree": "_tree",
            "_extra_totals": "_extra_totals",
        },
        defaults={"_level": False, "_tree": None, "_extra_totals": ()},
    ),
    "FeaturePosterior": SavedType(
        "dpjax.latent_features.result:FeaturePosterior",
        {
            "method": "method",
            "features": "features",
            "offset": "offset",
            "probabilities": "probabilities",
            "presence": "presence",
            "traces": "traces",
            "diagnostics": "diagnostics",
            "elbo": "elbo",
            "_scaling": "_scaling",
            "_named": "_has_column_names",
            "provenance": "provenance",
        },
    ),
    "SampledSource": SavedType(
        "dpjax.posterior.representations:MCMCRepresentation",
        {
            "model": "model",
            "data": "data",
            "hyper": "hyper",
            "stats": "stats",
            "alpha": "alpha",
            "partitions": "partitions",
            "traces": "traces",
            "diagnostics": "diagnostics",
        },
    ),
    "VariationalSource": SavedType(
        "dpjax.posterior.representations:VariationalRepresentation",
        {
            "model": "model",
            "data": "data",
            "hyper": "hyper",
            "stats": "stats",
            "_shapes": "_stick_shapes",
            "partitions": "partitions",
            "traces": "traces",
            "diagnostics": "diagnostics",
            "elbo": "elbo",
        },
    ),
    "StreamedPosterior": SavedType(
        "dpjax.posterior.streamed:StreamedPosterior",
        {
            "_source": "_representation",
            "_method": "_method",
            "_loss": "_loss",
            "_named": "_has_column_names",
            "_seed": "_seed",
            "clusters": "clusters",
            "_level": "_level",
            "_tree": "_tree",
            "_extra_totals": "_extra_totals",
        },
        defaults={"_level": False, "_tree": None, "_extra_totals": ()},
    ),
    "StreamedSource": SavedType(
        "dpjax.posterior.streamed:StreamedRepresentation",
        {
            "model": "model",
            "data": "data",
            "hyper": "hyper",
            "stats": "stats",
            "_shapes": "_stick_shapes",
            "partitions": "partitions",
            "traces": "traces",
            "diagnostics": "diagnostics",
            "elbo": "elbo",
            "file": "file",
            "coefficients": "natural_parameters",
            "wide": "use_float64",
            "cluster_of": "cluster_indices",
            "sizes": "sizes",
            "certainties": "certainty_histogram",
            "held_labels": "retained_labels",
            "held_certainty": "retained_certainty",
            "fair": "uniform_sample_count",
        },
    ),
    "StreamedFile": SavedType(
        "dpjax.data.chunked:StreamedFile",
        {
            "path": "path",
            "size": "row_count",
            "columns": "columns",
            "unused": "unused",
            "places": "column_indices",
            "stamp": "signature",
            "sample_rows": "sample_rows",
        },
    ),
    "SampledGroups": SavedType(
        "dpjax.posterior.groups:GroupedMCMCRepresentation",
        {
            "model": "model",
            "data": "data",
            "groups": "groups",
            "hyper": "hyper",
            "stats": "stats",
            "counts": "counts",
            "alpha": "alpha",
            "sticks": "sticks",
            "partitions": "partitions",
            "traces": "traces",
            "diagnostics": "diagnostics",
            "elbo": "elbo",
        },
    ),
    "VariationalGroups": SavedType(
        "dpjax.posterior.groups:GroupedVariationalRepresentation",
        {
            "model": "model",
            "data": "data",
            "groups": "groups",
            "hyper": "hyper",
            "stats": "stats",
            "counts": "counts",
            "alpha": "alpha",
            "sticks": "sticks",
            "partitions": "partitions",
            "traces": "traces",
            "diagnostics": "diagnostics",
            "elbo": "elbo",
        },
    ),
    "Groups": SavedType(
        "dpjax.data.groups:Groups",
        {"ids": "ids", "codes": "codes", "column": "column"},
    ),
    "KnownLabels": SavedType(
        "dpjax.data.known_labels:KnownLabels",
        {"classes": "classes", "codes": "codes"},
    ),
    "Model": SavedType(
        "dpjax.kernels.row_pass.rows:Model",
        {"prior": "prior", "family": "family"},
    ),
    "Scaling": SavedType(
        "dpjax.data.scaling:Scaling",
        {
            "names": "names",
            "kept": "column_indices",
            "centre": "center",
            "spread": "scale",
            "deviation": "deviation",
            "step": "resolution",
            "missing": "missing",
            "supports": "supports",
            "families": "families",
            "left_out": "excluded_columns",
            "categories": "categories",
            "log_constant": "log_constant",
            "encodings": "encodings",
            "one_hot_groups": "one_hot_groups",
        },
        defaults={"encodings": {}, "one_hot_groups": ()},
    ),
    "Encoding": SavedType(
        "dpjax.data.encoding:Encoding",
        {
            "kind": "kind",
            "lower": "lower",
            "upper": "upper",
            "step": "step",
            "levels": "levels",
            "transform": "transform",
            "knots": "knots",
            "lower_tail": "lower_tail",
            "upper_tail": "upper_tail",
            "point_masses": "point_masses",
            "has_intervals": "has_intervals",
        },
    ),
    "Transform": SavedType(
        "dpjax.data.encoding:Transform",
        {"lower": "lower", "upper": "upper", "scale": "scale", "power": "power"},
    ),
    "Tail": SavedType("dpjax.data.encoding:Tail", {"mean": "mean", "variance": "variance"}),
    "Clusters": SavedType(
        "dpjax.posterior.clusters:Clusters",
        {"size": "size", "weight": "weight", "parameters": "parameters"},
    ),
    "Hierarchy": SavedType(
        "dpjax.partitions.hierarchy:Hierarchy",
        {
            "linkage": "linkage",
            "support": "support",
            "default_count": "default_count",
            "is_background": "is_background",
        },
    ),
    "FeatureTotals": SavedType(
        "dpjax.posterior.description:FeatureTotals",
        {"column": "column", "category": "category", "scale": "scale", "sums": "sums"},
    ),
    "Estimate": SavedType(
        "dpjax.posterior.clusters:Estimate",
        {"value": "value", "lower": "lower", "upper": "upper"},
    ),
    "Diagnostics": SavedType(
        "dpjax.diagnostics.convergence:Diagnostics",
        {
            "problems": "problems",
            "quantities": "quantities",
            "partition_gap": "partition_gap",
            "warmup": "warmup",
            "sweeps": "sweeps",
            "truncation": "truncation",
            "truncation_bound": "truncation_bound",
            "truncation_reached": "truncation_reached",
            "divergences": "divergences",
            "checks": "checks",
            "restart_gaps": "restart_gaps",
        },
        defaults={
            "truncation": None,
            "truncation_bound": None,
            "truncation_reached": None,
            "divergences": None,
            "checks": {},
            "restart_gaps": (),
        },
    ),
    "ConvergenceCheck": SavedType(
        "dpjax.diagnostics.convergence:ConvergenceCheck",
        {"converged": "converged", "rhat": "rhat", "ess": "ess"},
    ),
    "Mixing": SavedType(
        "dpjax.diagnostics.statistics:ConvergenceStatistics",
        {"rhat": "rhat", "ess_bulk": "ess_bulk", "ess_tail": "ess_tail"},
    ),
    "PartitionGap": SavedType(
        "dpjax.diagnostics.statistics:PartitionDistances",
        {"between": "between", "within": "within", "standard_error": "standard_error"},
    ),
    "DirichletWeights": SavedType(
        "dpjax.priors.dirichlet:DirichletWeights",
        {"start": "start", "hyperprior": "hyperprior"},
    ),
    "Franchise": SavedType(
        "dpjax.priors.hdp_weights:HDPWeights",
        {"within": "within", "shared": "shared"},
    ),
    "FiniteWeights": SavedType(
        "dpjax.priors.finite:FiniteWeights",
        {
            "components": "components",
            "start": "start",
            "hyperprior": "hyperprior",
            "nodes": "nodes",
            "log_mass": "log_mass",
        },
    ),
    "UnknownFiniteWeights": SavedType(
        "dpjax.priors.finite:UnknownFiniteWeights",
        {"concentration": "concentration", "log_prior": "log_prior"},
    ),
    "PitmanYorWeights": SavedType(
        "dpjax.priors.pitman_yor:PitmanYorWeights",
        {
            "start": "start",
            "for_alpha": "for_alpha",
            "for_discount": "for_discount",
            "nodes": "nodes",
            "log_mass": "log_mass",
        },
    ),
    "NormalWishart": SavedType(
        "dpjax.families.normal_wishart.model:NormalWishart",
        {
            "mean": "mean",
            "kappas": "kappas",
            "log_kappa_prior": "log_kappa_prior",
            "df": "df",
            "scale": "scale",
            "rounding": "rounding",
            "tight_probability": "tight_probability",
            "most_missing": "max_missing_count",
            "often_missing": "is_often_missing",
            "has_few_patterns": "has_few_patterns",
        },
        defaults={
            "often_missing": False,
            "has_few_patterns": False,
            "tight_probability": np.float64(0),
        },
    ),
    "IntervalNormalWishart": SavedType(
        "dpjax.families.normal_wishart.intervals:IntervalNormalWishart",
        {
            "mean": "mean",
            "kappas": "kappas",
            "log_kappa_prior": "log_kappa_prior",
            "df": "df",
            "scale": "scale",
            "rounding": "rounding",
            "tight_probability": "tight_probability",
            "max_missing_count": "max_missing_count",
            "is_often_missing": "is_often_missing",
            "has_few_patterns": "has_few_patterns",
            "interval_columns": "interval_columns",
        },
    ),
    "OneHotCategories": SavedType(
        "dpjax.families.one_hot:OneHotCategories",
        {
            "concentration": "concentration",
            "unseen": "unseen",
            "level_columns": "level_columns",
            "level_codes": "level_codes",
            "level_indices": "level_indices",
            "is_binary": "is_binary",
            "sparse": "sparse",
            "indicator_columns": "indicator_columns",
        },
    ),
    "EncodedProduct": SavedType(
        "dpjax.families.encoded:EncodedProduct",
        {"parts": "parts", "columns": "columns"},
    ),
    "NormalMeans": SavedType(
        "dpjax.families.location:NormalMeans",
        {
            "basis": "basis",
            "log_det": "log_det",
            "mean": "mean",
            "precision": "precision",
            "rounding": "rounding",
            "most_missing": "max_missing_count",
            "often_missing": "is_often_missing",
            "has_few_patterns": "has_few_patterns",
        },
        defaults={"often_missing": False, "has_few_patterns": False},
    ),
    "DirichletCategories": SavedType(
        "dpjax.families.categories:DirichletCategories",
        {
            "concentration": "concentration",
            "unseen": "unseen",
            "column": "level_columns",
            "code": "level_codes",
            "place": "level_indices",
            "binary": "is_binary",
            "sparse": "sparse",
        },
        defaults={"sparse": False},
    ),
    "GammaPoisson": SavedType(
        "dpjax.families.poisson:GammaPoisson",
        {"shape": "shape", "rate": "rate"},
    ),
    "DirichletMultinomial": SavedType(
        "dpjax.families.multinomial:DirichletMultinomial",
        {
            "concentration": "concentration",
            "lengths": "total_quantiles",
            "sparse": "is_sparse",
            "gaps": "has_missing_values",
        },
    ),
    "Product": SavedType(
        "dpjax.families.product:Product",
        {"parts": "parts", "columns": "columns"},
    ),
    "Components": SavedType(
        "dpjax.families.nonconjugate:NonconjugateModel",
        {
            "model": "model",
            "centre": "center",
            "spread": "scale",
            "fixed_support": "is_support_fixed",
        },
    ),
    "Parameterised": SavedType(
        "dpjax.families.parameters:ParameterizedDistribution",
        {
            "priors": "priors",
            "fixed": "fixed",
            "usual": "default_values",
            "distribution": "distribution",
            "joint": "is_multivariate",
        },
    ),
}

# Only checkpoints hold these, so the keys may change together with ``checkpoint.VERSION``.
CHECKPOINT_TYPES: dict[str, SavedType] = {
    "SamplerState": SavedType(
        "dpjax.kernels.mcmc.sweep:SamplerState",
        {
            "labels": "labels",
            "stats": "stats",
            "hyper": "hyper",
            "alpha": "alpha",
            "sticks": "sticks",
        },
    ),
    "NutsState": SavedType(
        "dpjax.kernels.mcmc.nuts:NUTSState",
        {
            "labels": "labels",
            "stats": "stats",
            "hyper": "hyper",
            "alpha": "alpha",
            "sticks": "sticks",
            "tuning": "adaptation",
            "divergences": "divergences",
        },
    ),
    "Tuning": SavedType(
        "dpjax.kernels.mcmc.nuts:AdaptationState",
        {
            "step": "step_size",
            "averaging": "dual_averaging_state",
            "squares": "squared_gradients",
            "seen": "atom_count",
        },
    ),
    "VariationalState": SavedType(
        "dpjax.kernels.vi.cavi:VariationalState",
        {
            "stats": "stats",
            "entropy": "entropy",
            "truncation": "truncation",
            "hyper": "hyper",
            "alpha": "alpha",
            "penalty": "penalty",
        },
    ),
    "VariationalInfo": SavedType(
        "dpjax.kernels.vi.cavi:VariationalInfo",
        {
            "elbo": "elbo",
            "imprecise": "imprecise",
            "coefficients": "natural_parameters",
            "survey": "move_statistics",
        },
    ),
    "Survey": SavedType(
        "dpjax.kernels.vi.cavi:MoveStatistics",
        {
            "merge_entropy": "merge_entropy",
            "removal": "deletion_score",
            "odd_score": "outlier_score",
            "odd_row": "outlier_row",
        },
    ),
    "Fit": SavedType(
        "dpjax.inference.vi.search:VariationalFit",
        {"state": "state", "elbo": "elbo", "info": "info"},
    ),
    "PassState": SavedType(
        "dpjax.inference.streaming.driver:PassState",
        {"state": "state", "trace": "trace", "seeking": "is_searching", "wide": "use_float64"},
    ),
}

SAVED_TYPES: dict[str, SavedType] = RESULT_TYPES | CHECKPOINT_TYPES
