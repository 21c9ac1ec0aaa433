"""Estimates of a fit's memory use, which are checked against the free memory before it starts."""

from typing import NamedTuple

import jax

from dpjax._utils.memory import measure_available_memory
from dpjax.data.table import is_sparse
from dpjax.errors import InputError
from dpjax.runtime.capacity import DRAW_BUDGET_BYTES, MIN_STORED_DRAWS
from dpjax.runtime.dataset import Dataset
from dpjax.runtime.threads import count_workers

# Bytes per row for the shuffled order, the point estimate and its certainty.
RESULT_BYTES = 24
# Bytes per row and chain for the labels: on the host, on the device, and during a sweep.
INITIAL_LABEL_BYTES, LABEL_BYTES, SWEEP_BYTES = 2, 2, 10
# Copies of the statistics during a sweep, and of the traces during the diagnostics.
STATISTIC_COPIES, TRACE_COPIES = 6, 4


class Workload(NamedTuple):
    """The sizes that determine the memory use of a fit.

    Attributes
    ----------
    row_count, column_count : int
        Shape of the data. For sparse data, ``column_count`` is the words stored per row.
    statistic_count, capacity : int
        Length of T(x), and length of the component arrays.
    width : int
        Rows per tile.
    chains, draws : int
        Number of chains, and draws per chain. ``draws`` is 0 for variational inference.
    row_shard_count, chain_shard_count : int
        Shape of the device mesh.
    local_device_count : int
        Devices of the mesh that belong to this process.
    unread : int
        Bytes of data that are not in memory yet.
    """

    row_count: int
    column_count: int
    statistic_count: int
    capacity: int
    width: int
    chains: int
    draws: int
    row_shard_count: int = 1
    chain_shard_count: int = 1
    local_device_count: int = 1
    unread: int = 0

    @classmethod
    def from_fit(
        cls, data: Dataset, statistic_count: int, capacity: int, chains: int, draws: int
    ) -> "Workload":
        """Create the workload of a fit of ``data``, with the sharding of its mesh."""
        column_count = (
            2 * data.values.nnz // data.row_count if is_sparse(data.values) else data.columns
        )
        workload = cls(
            data.row_count, column_count, statistic_count, capacity, data.width, chains, draws
        )
        if data.mesh is None:
            return workload
        return workload._replace(
            row_shard_count=data.shards,
            chain_shard_count=data.mesh.size // data.shards,
            local_device_count=len(data.mesh.local_devices),
        )


def estimate_required_bytes(workload: Workload, device: jax.Device) -> tuple[int, int]:
    """Estimate the bytes that are needed on the host and on each device.

    The estimate is a lower bound: it omits small arrays and those that depend on the clusters
    found.
    """
    row_count = workload.row_count // workload.row_shard_count
    chains = workload.chains // workload.chain_shard_count
    uses_threads = (
        device.platform == "cpu" and workload.row_shard_count * workload.chain_shard_count == 1
    )
    concurrent_chains = min(chains, count_workers(device)) if uses_threads else chains
    state_bytes = 8 * workload.capacity * workload.statistic_count
    device_bytes = 4 * row_count * workload.column_count + concurrent_chains * (
        STATISTIC_COPIES * state_bytes + 4 * workload.width * workload.capacity
    )
    host_bytes = workload.unread + RESULT_BYTES * workload.row_count
    if workload.row_shard_count > 1 and device.platform != "cpu":
        host_bytes += 4 * workload.row_count * workload.column_count
    if workload.draws:
        draw_bytes = workload.chains * (workload.row_count + state_bytes)
        device_bytes += (
            chains * (LABEL_BYTES * row_count + state_bytes)
            + concurrent_chains * SWEEP_BYTES * row_count
        )
        host_bytes += min(
            workload.draws * draw_bytes, max(DRAW_BUDGET_BYTES // 2, MIN_STORED_DRAWS * draw_bytes)
        )
        host_bytes += workload.chains * (
            INITIAL_LABEL_BYTES * workload.row_count + TRACE_COPIES * 32 * workload.draws
        )
    if device.platform == "cpu":
        return host_bytes + workload.local_device_count * device_bytes, 0
    return host_bytes, device_bytes


def measure_free_memory(device: jax.Device) -> tuple[float, float]:
    """Measure the free memory.

    Parameters
    ----------
    device : jax.Device
        Device that will run the fit.

    Returns
    -------
    host_bytes, device_bytes : float
        Free bytes on the host, within any cgroup limit, and on the device.
    """
    stats = device.memory_stats() or {}
    return (
        measure_available_memory(),
        stats.get("bytes_limit", float("inf")) - stats.get("bytes_in_use", 0),
    )


def check_memory(workload: Workload, device: jax.Device) -> int:
    """Check that a fit has enough free memory.

    Parameters
    ----------
    workload : Workload
        Size of the fit.
    device : jax.Device
        Device that runs the work.

    Returns
    -------
    int
        Estimated bytes on the host and on this process's devices together.

    Raises
    ------
    InputError
        If the memory is insufficient. The message names settings that would fit.
    """
    free_bytes = measure_free_memory(device)

    def fits_in_memory(candidate: Workload) -> bool:
        return all(
            required <= free
            for required, free in zip(
                estimate_required_bytes(candidate, device), free_bytes, strict=True
            )
        )

    host_bytes, device_bytes = estimate_required_bytes(workload, device)
    if fits_in_memory(workload):
        return host_bytes + device_bytes * workload.local_device_count

    def find_largest_setting(name: str, min_value: int) -> int:
        """Halve the setting ``name`` until the workload fits. Return 0 if it never does."""
        value = getattr(workload, name)
        while value > min_value:
            if fits_in_memory(workload._replace(**{name: (value := max(value // 2, min_value))})):
                return value
        return 0

    remedies = []
    if chains := find_largest_setting("chains", 1):
        remedies.append(f"chains={chains}")
    if draws := find_largest_setting("draws", 100):
        remedies.append(f"draws={draws} with thin={workload.draws // draws}")
    if workload.draws and fits_in_memory(
        workload._replace(draws=0, chains=min(workload.chains, 4))
    ):
        remedies.append("method='vi'" + " with chains=4" * (workload.chains > 4))
    if host_bytes <= free_bytes[0]:
        remedies.append("more devices")
    remedies = remedies or ["method='svi' on a Parquet or .npy file, which is read in chunks"]
    required, free, location = (
        (host_bytes, free_bytes[0], "memory")
        if host_bytes > free_bytes[0]
        else (device_bytes, free_bytes[1], device)
    )
    raise InputError(
        f"This fit needs at least {format_gigabytes(required)} of {location}, and "
        f"{format_gigabytes(max(free, 0))} is free. It would fit with {', or '.join(remedies)}."
    )


def check_result_memory(workloads: list[Workload], device: jax.Device) -> None:
    """Check that the stored draws of many MCMC fits can be in host memory at once.

    Parameters
    ----------
    workloads : list of Workload
        Size of each fit.
    device : jax.Device
        Device that runs the work.

    Raises
    ------
    InputError
        If the memory is insufficient. The message names settings that would fit.
    """
    draw_sizes = [
        workload.chains * (workload.row_count + 8 * workload.capacity * workload.statistic_count)
        for workload in workloads
    ]
    required = sum(
        min(workload.draws * draw_bytes, DRAW_BUDGET_BYTES // 2)
        for workload, draw_bytes in zip(workloads, draw_sizes, strict=True)
    )
    if required > (free := measure_free_memory(device)[0]):
        draws = int(free / sum(draw_sizes) / 2)
        raise InputError(
            f"The draws of these fits need at least {format_gigabytes(required)} of memory, and "
            f"{format_gigabytes(free)} is free. They would fit with "
            f"{f'draws={draws} and a larger thin, or ' * (draws > 7)}method='vi', or with fewer "
            f"data sets at a time."
        )


def format_gigabytes(byte_count: float) -> str:
    """Format ``byte_count`` in decimal gigabytes, such as "1.5 GB"."""
    return f"{byte_count / 1e9:,.{1 if byte_count >= 1e9 else 2}f} GB"
