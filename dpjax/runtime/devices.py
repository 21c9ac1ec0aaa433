"""Device selection and sharding, on one host or several.

The mesh has one axis for chains and one for tiles of rows. Every process holds the complete data
and runs the same host code. Only the arrays on the devices are sharded.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dpjax.errors import InputError
from dpjax.kernels.row_pass.rows import ROW_AXIS, Rows
from dpjax.numerics.backend import PyTree
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.threads import find_device

CHAIN_AXIS = "chains"
SHARD_OPTIONS = ("auto", "chains", "rows", "none")
# With fewer rows per device, kernel launches and synchronization dominate a pass.
MIN_ROWS_PER_SHARD = 65_536

REPLICATED: PyTree = PartitionSpec()
CHAIN_SPEC = PartitionSpec(CHAIN_AXIS)
CHAIN_AND_ROW_SPEC = PartitionSpec(CHAIN_AXIS, ROW_AXIS)
_TILES_SPEC: PyTree = PartitionSpec(ROW_AXIS)
ROWS_SPEC: PyTree = Rows(*[REPLICATED] * len(Rows._fields))._replace(
    tiles=_TILES_SPEC, weights=_TILES_SPEC
)


def find_devices(device: jax.Device | Sequence[jax.Device] | str | None) -> list[jax.Device]:
    """Resolve the ``device`` argument to a list of JAX devices.

    Parameters
    ----------
    device : jax.Device, list of jax.Device, str or None
        Devices, a platform name, or None for JAX's default.

    Returns
    -------
    list of jax.Device
        The given devices, or all visible devices of the platform on every host.

    Raises
    ------
    InputError
        If a list is empty, has duplicates, mixes platforms or spans only some of the processes.
    """
    if isinstance(device, list | tuple):
        if not device or not all(isinstance(item, jax.Device) for item in device):
            raise InputError(
                "A list for device must hold JAX devices, such as jax.devices()[:2], "
                f"not {device!r}."
            )
        if len(set(device)) < len(device) or len({item.platform for item in device}) > 1:
            raise InputError(
                f"The devices in device={device!r} must be different, and of one platform."
            )
        if 1 < count_hosts(device) < jax.process_count():
            raise InputError(
                f"device spans {count_hosts(device)} of the {jax.process_count()} processes. "
                "List the devices of one process, or at least one device of every process."
            )
        return list(device)
    first = find_device(device)
    requested = jax.default_device.value if device is None else device
    return [first] if isinstance(requested, jax.Device) else jax.devices(first.platform)


def count_hosts(devices: Sequence[jax.Device]) -> int:
    """Count the processes that own ``devices``."""
    return len({device.process_index for device in devices})


def get_local_device(devices: list[jax.Device]) -> jax.Device:
    """Get this process's first device in ``devices``, which runs all unsharded work.

    Raises
    ------
    InputError
        If this process owns none of ``devices``.
    """
    for device in devices:
        if device.process_index == jax.process_index():
            return device
    raise InputError(
        f"device={devices!r} has no device of process {jax.process_index()}. "
        "Add one from jax.local_devices()."
    )


def select_mesh(
    devices: list[jax.Device],
    shard: str,
    row_count: int,
    chain_count: int,
    supports_row_sharding: bool,
) -> Mesh | None:
    """Select how chains and rows are sharded over the devices.

    Parameters
    ----------
    devices : list of jax.Device
        The available devices.
    shard : {"auto", "chains", "rows", "none"}
        The requested sharding.
    row_count, chain_count : int
        Size of the fit.
    supports_row_sharding : bool
        Whether the method and the model can shard the rows.

    Returns
    -------
    Mesh or None
        A mesh with the axes ``CHAIN_AXIS`` and ``ROW_AXIS``, or None if one device is used.

    Raises
    ------
    InputError
        If ``shard`` is unknown, or is not possible for this fit.
    """
    if shard not in SHARD_OPTIONS:
        raise InputError(
            f"shard must be one of {', '.join(map(repr, SHARD_OPTIONS))}, not {shard!r}."
        )
    device_count = len(devices)
    if shard == "none" or device_count == 1:
        return None
    if shard == "rows" and not supports_row_sharding:
        raise InputError("shard='rows' is not supported by this method or model. Omit shard.")
    if shard == "rows" or (
        shard == "auto" and supports_row_sharding and row_count >= device_count * MIN_ROWS_PER_SHARD
    ):
        shape = 1, device_count
    elif count_hosts(devices) == 1:
        shape = max(size for size in range(1, device_count + 1) if chain_count % size == 0), 1
    elif chain_count % device_count == 0 or (shard == "auto" and supports_row_sharding):
        # A process with no device in the mesh would get no result.
        shape = (
            math.gcd(chain_count, device_count),
            device_count // math.gcd(chain_count, device_count),
        )
    elif shard == "auto":
        return None
    else:
        raise InputError(
            f"Across hosts, shard='chains' needs chains to be a multiple of the {device_count} "
            f"devices, not {chain_count}."
        )
    grid = np.array(devices[: math.prod(shape)]).reshape(shape)
    return Mesh(grid, (CHAIN_AXIS, ROW_AXIS)) if grid.size > 1 else None


def is_multihost(mesh: Mesh | None) -> bool:
    """Check whether ``mesh`` spans more than one process."""
    return mesh is not None and mesh.is_multi_process


@cache
def shard_function(
    function: Any, mesh: Mesh | None, specs: tuple[PyTree, ...], out_specs: PyTree
) -> Callable[..., Any]:
    """Wrap a compiled function in ``jax.shard_map``. The result is cached.

    Parameters
    ----------
    function : callable
        A function decorated with ``compile_function``. It receives each ``Rows`` argument with the
        index and the row count of its own shard.
    mesh : Mesh or None
        With None, ``function`` is returned unchanged.
    specs : tuple of PyTree
        Partition specs of the arguments. None marks a static argument.
    out_specs : PyTree
        Partition specs of the results.

    Returns
    -------
    callable
        A compiled function of the global arrays.
    """
    if mesh is None:
        return function

    def localize_rows(value: PyTree) -> PyTree:
        if not isinstance(value, Rows) or mesh.shape[ROW_AXIS] == 1:
            return value
        shard_index, rows_per_shard = jax.lax.axis_index(ROW_AXIS), math.prod(value.label_shape)
        return value._replace(
            shard=shard_index,
            row_count=jnp.clip(value.row_count - shard_index * rows_per_shard, 0, rows_per_shard),
        )

    @compile_function(
        *(index for index, spec in enumerate(specs) if spec is None), is_persistent=False
    )
    def call_sharded(*arguments: PyTree) -> PyTree:
        traced = {index: arguments[index] for index, spec in enumerate(specs) if spec is not None}

        def call_on_shard(traced: dict[int, PyTree]) -> PyTree:
            return function.__wrapped__(
                *(localize_rows(traced.get(i, x)) for i, x in enumerate(arguments))
            )

        in_specs = ({index: specs[index] for index in traced},)
        mapped = jax.shard_map(
            call_on_shard, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        return mapped(traced)

    return call_sharded


def shard_arrays(tree: PyTree, mesh: Mesh, specs: PyTree) -> PyTree:
    """Shard host arrays over a mesh.

    Parameters
    ----------
    tree : PyTree
        Arrays of which every process holds a complete copy.
    mesh : Mesh
        The target devices.
    specs : PyTree
        Partition specs, as a prefix of ``tree``.

    Returns
    -------
    PyTree
        Global JAX arrays, in the structure of ``tree``.
    """

    def shard_subtree(spec: PartitionSpec, subtree: PyTree) -> PyTree:
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__),
            subtree,
        )

    return jax.tree.map(shard_subtree, specs, jax.tree.map(np.asarray, tree))


def fetch_to_host(tree: PyTree) -> PyTree:
    """Copy the arrays of ``tree`` to the host, as complete NumPy arrays.

    If any array is sharded across processes, every process must call this function.
    """

    def gather_leaf(leaf: PyTree) -> PyTree:
        is_distributed = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
        return multihost_utils.process_allgather(leaf, tiled=True) if is_distributed else leaf

    return jax.device_get(jax.tree.map(gather_leaf, tree))


def broadcast_from_first_host(mesh: Mesh | None, value: np.ndarray) -> np.ndarray:
    """Return the first process's ``value`` on every process of ``mesh``."""
    return multihost_utils.broadcast_one_to_all(value) if is_multihost(mesh) else value


def is_same_on_all_hosts(text: str) -> bool:
    """Check whether all processes pass the same ``text``, whose length must not differ."""
    value = np.frombuffer(text.encode(), np.uint8)
    return bool((multihost_utils.process_allgather(value) == value).all())
