"""The saved-name table agrees with the released file format and with the classes it names."""

import ast
import dataclasses
import inspect
import json

import pytest

import dpjax
from dpjax.storage import codec
from dpjax.storage.saved_types import RESULT_TYPES, SAVED_TYPES
from tests.fits import SAVED

# The class and field names in released files. No rename changes this list.
FORMAT_1_NAMES = {
    "Posterior": "_source _method _loss _named _seed labels certainty clusters",
    "FeaturePosterior": (
        "method features offset probabilities presence traces diagnostics elbo _scaling _named "
        "provenance"
    ),
    "SampledSource": "model data hyper stats alpha partitions traces diagnostics",
    "VariationalSource": "model data hyper stats _shapes partitions traces diagnostics elbo",
    "StreamedPosterior": "_source _method _loss _named _seed clusters",
    "StreamedSource": (
        "model data hyper stats _shapes partitions traces diagnostics elbo file coefficients "
        "wide cluster_of sizes certainties held_labels held_certainty fair"
    ),
    "StreamedFile": "path size columns unused places stamp sample_rows",
    "SampledGroups": (
        "model data groups hyper stats counts alpha sticks partitions traces diagnostics elbo"
    ),
    "VariationalGroups": (
        "model data groups hyper stats counts alpha sticks partitions traces diagnostics elbo"
    ),
    "Groups": "ids codes column",
    "KnownLabels": "classes codes",
    "Model": "prior family",
    "Scaling": (
        "names kept centre spread deviation step missing supports families left_out categories "
        "log_constant"
    ),
    "Clusters": "size weight parameters",
    "Estimate": "value lower upper",
    "Diagnostics": (
        "problems quantities partition_gap warmup sweeps truncation truncation_bound "
        "truncation_reached divergences"
    ),
    "Mixing": "rhat ess_bulk ess_tail",
    "PartitionGap": "between within standard_error",
    "DirichletWeights": "start hyperprior",
    "Franchise": "within shared",
    "FiniteWeights": "components start hyperprior nodes log_mass",
    "UnknownFiniteWeights": "concentration log_prior",
    "PitmanYorWeights": "start for_alpha for_discount nodes log_mass",
    "NormalWishart": "mean kappas log_kappa_prior df scale rounding most_missing often_missing",
    "NormalMeans": "basis log_det mean precision rounding most_missing often_missing",
    "DirichletCategories": "concentration unseen column code place binary sparse",
    "GammaPoisson": "shape rate",
    "DirichletMultinomial": "concentration lengths sparse gaps",
    "Product": "parts columns",
    "Components": "model centre spread fixed_support",
    "Parameterised": "priors fixed usual distribution joint",
}


def find_declared_attributes(cls):
    """The class attributes, and those that a method of the class or a base assigns on ``self``."""
    attributes = set(dir(cls))
    for base in cls.__mro__:
        if base.__module__.startswith("dpjax."):
            attributes |= {
                node.attr
                for node in ast.walk(ast.parse(inspect.getsource(base)))
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            }
    return attributes


@pytest.mark.parametrize("saved_name", FORMAT_1_NAMES)
def test_released_names_stay_and_later_fields_have_defaults(saved_name):
    saved_type, released_fields = RESULT_TYPES[saved_name], set(FORMAT_1_NAMES[saved_name].split())
    assert released_fields <= set(saved_type.field_names)
    assert set(saved_type.field_names) - released_fields <= set(saved_type.defaults)
    assert set(saved_type.defaults) <= set(saved_type.field_names)


@pytest.mark.parametrize("saved_name", SAVED_TYPES)
def test_each_entry_matches_its_class(saved_name):
    saved_type = SAVED_TYPES[saved_name]
    cls, attributes = saved_type.resolve_class(), sorted(saved_type.field_names.values())
    # The encoder finds an entry by the defining module, so a re-exported name is not enough.
    assert saved_type.class_path == f"{cls.__module__}:{cls.__qualname__}"
    if dataclasses.is_dataclass(cls):
        assert attributes == sorted(field.name for field in dataclasses.fields(cls) if field.init)
    elif issubclass(cls, tuple):
        assert attributes == sorted(cls._fields)
    else:
        assert attributes == sorted(set(attributes) & find_declared_attributes(cls))


def test_encoding_uses_the_saved_names():
    encoded = codec.encode(dpjax.load(SAVED / "vi-1.nc"), lambda name, array: name)
    saved_name, fields = json.loads(json.dumps(encoded))
    assert saved_name == "Posterior" and set(FORMAT_1_NAMES["Posterior"].split()) <= set(fields)


def test_a_field_that_older_files_lack_gets_its_default():
    # This file predates the field.
    assert dpjax.load(SAVED / "slice-1.nc").diagnostics.truncation is None


@pytest.mark.parametrize(
    "fields", [{"value": 1, "lower": 0}, {"value": 1, "lower": 0, "upper": 2, "median": 1}]
)
def test_a_missing_or_unknown_field_is_rejected(fields):
    with pytest.raises(ValueError, match=r"Estimate.*(upper|median)"):
        codec.decode(["Estimate", fields], None, None)
