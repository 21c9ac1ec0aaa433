"""Encoding of nested objects as JSON and separate arrays. Decoding executes no saved code.

None, booleans, numbers and strings are encoded as they are. Any other value is ``[kind, content]``.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import scipy.sparse

from dpjax.errors import InputError
from dpjax.runtime.dataset import Dataset, expand_columns
from dpjax.runtime.threads import find_device
from dpjax.storage.distributions import decode_distribution, encode_distribution
from dpjax.storage.saved_types import SAVED_TYPES

# A netCDF variable takes milliseconds to create, so small arrays go in the JSON.
MAX_INLINE_SIZE = 256
CSR_FIELDS = ("data", "indices", "indptr", "shape")
# The attributes of a Dataset that a fit sets. Older files lack them.
FIT_FIELDS = ("weight_summary", "known_labels")
_SAVED_NAMES = {saved_type.class_path: name for name, saved_type in SAVED_TYPES.items()}


def encode(value: Any, write_array: Callable[[str, np.ndarray], str], name: str = "") -> Any:
    """Convert an object to a tree that ``json.dumps`` accepts.

    Parameters
    ----------
    value : object
        Scalars, arrays, containers, NumPyro distributions and the classes in ``SAVED_TYPES``.
    write_array : callable
        ``write_array(name, array)`` stores a large array and returns its path.
    name : str
        The name of the field that contains ``value``.

    Returns
    -------
    object
        The encoded tree.

    Raises
    ------
    InputError
        If ``value`` contains any other type.
    """

    def encode_fields(items: Mapping[str, object]) -> dict[str, Any]:
        return {key: encode(item, write_array, key.lstrip("_")) for key, item in items.items()}

    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise InputError(f"Cannot save {name!r}, an array of {array.dtype}.")
        values = (
            array.ravel().tolist() if array.size <= MAX_INLINE_SIZE else write_array(name, array)
        )
        return ["array", {"dtype": array.dtype.name, "shape": array.shape, "values": values}]
    if type(value) in (tuple, list):
        return [type(value).__name__, [encode(item, write_array, name) for item in value]]
    if type(value) is dict:
        return [
            "dict",
            [[encode(key, write_array), encode(x, write_array, name)] for key, x in value.items()],
        ]
    if isinstance(value, Dataset):
        fields = {"observed": value.observed, "scaling": value.scaling, "weights": value.weights}
        return ["Dataset", encode_fields(fields | {key: getattr(value, key) for key in FIT_FIELDS})]
    if scipy.sparse.issparse(value):
        return ["csr", encode_fields({key: getattr(value, key) for key in CSR_FIELDS})]
    if (distribution := encode_distribution(value)) is not None:
        return ["numpyro", encode_fields(distribution)]
    saved_name = _SAVED_NAMES.get(f"{type(value).__module__}:{type(value).__qualname__}")
    if saved_name is None:
        raise InputError(f"Cannot save a {type(value).__name__}, which is not one of dpjax's own.")
    field_names = SAVED_TYPES[saved_name].field_names
    return [
        saved_name,
        encode_fields({key: getattr(value, field_names[key]) for key in field_names}),
    ]


def decode(
    node: Any, read_array: Callable[[str], np.ndarray], device: jax.Device | str | None
) -> Any:
    """Restore the object that `encode` converted.

    Parameters
    ----------
    node : object
        The encoded tree.
    read_array : callable
        ``read_array(path)`` returns an array that was stored separately.
    device : jax.Device, str or None
        The device of any restored ``Dataset``.

    Returns
    -------
    object
        The restored object.

    Raises
    ------
    InputError
        If the tree names a class that is not in ``SAVED_TYPES``.
    """
    if not isinstance(node, list):
        return node
    kind, content = node
    if kind == "array":
        values = content["values"]
        array = np.asarray(
            read_array(values) if isinstance(values, str) else values, content["dtype"]
        )
        return array.reshape(content["shape"])[()]
    if kind in ("tuple", "list"):
        items = [decode(item, read_array, device) for item in content]
        return tuple(items) if kind == "tuple" else items
    if kind == "dict":
        return {
            decode(key, read_array, device): decode(item, read_array, device)
            for key, item in content
        }
    if kind not in ("Dataset", "csr", "numpyro") and kind not in SAVED_TYPES:
        raise InputError(f"it holds a {kind!r}, which this version does not know. Upgrade dpjax.")
    fields = {key: decode(item, read_array, device) for key, item in content.items()}
    if kind == "numpyro":
        return decode_distribution(**fields)
    if kind == "csr":
        matrix = scipy.sparse.csr_array(
            tuple(fields[key] for key in CSR_FIELDS[:3]), fields["shape"]
        )
        matrix.check_format(full_check=True)
        return matrix
    if kind == "Dataset":
        scaling = fields["scaling"]
        values = expand_columns(fields["observed"], scaling)
        data = Dataset(values, scaling, find_device(device), weights=fields.get("weights"))
        vars(data).update({key: fields.get(key) for key in FIT_FIELDS})
        return data
    return _restore_instance(kind, fields)


def _restore_instance(saved_name: str, fields: dict[str, Any]) -> object:
    saved_type = SAVED_TYPES[saved_name]
    fields = copy.deepcopy(dict(saved_type.defaults)) | fields
    if mismatched := fields.keys() ^ saved_type.field_names.keys():
        raise ValueError(f"{saved_name} has missing or unknown fields: {sorted(mismatched)}")
    attributes = {attribute: fields[key] for key, attribute in saved_type.field_names.items()}
    cls = saved_type.resolve_class()
    if dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        return cls(**attributes)
    instance: object = object.__new__(cls)
    vars(instance).update(attributes)
    return instance
