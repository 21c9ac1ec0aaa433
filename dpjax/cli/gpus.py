"""Assignment of a host's GPUs to the processes of a distributed fit.

JAX gives a process launched by hand all GPUs of its host. Under Slurm it gives each the single
index ``SLURM_LOCALID``, which does not exist if Slurm binds one GPU to each task, and leaves GPUs
idle if there are fewer tasks than GPUs. Comparing the GPUs' UUIDs handles all of these layouts.
"""

import ctypes
import json
import os
from collections.abc import Sequence
from importlib.metadata import entry_points

import jax

from dpjax._utils.text import format_count
from dpjax.errors import InputError

EXCHANGE_TIMEOUT_MS = 300_000
UUID_BYTES = 16


def find_assignable_gpus(device: str | None) -> list[str]:
    """List the GPUs that JAX would open, without initializing its backend.

    Parameters
    ----------
    device : str or None
        Platform requested for the fit; None selects JAX's default.

    Returns
    -------
    list of str
        UUIDs in the order of the CUDA device indices. Empty if the fit will not use CUDA, or if
        ``JAX_LOCAL_DEVICE_IDS`` selects the devices.
    """
    platforms = jax.config.values["jax_platforms"] or "cuda"
    if (
        device in ("cpu", "tpu")
        or os.environ.get("JAX_LOCAL_DEVICE_IDS")
        or not {"cuda", "gpu"}.intersection(platforms.split(","))
        or not any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins"))
    ):
        return []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    return query_gpu_uuids(driver)


def query_gpu_uuids(driver: ctypes.CDLL) -> list[str]:
    """Query the CUDA driver, which applies ``CUDA_VISIBLE_DEVICES`` and creates no context.

    Parameters
    ----------
    driver : ctypes.CDLL
        The CUDA driver library. Its functions return 0 on success.

    Returns
    -------
    list of str
        Hexadecimal UUID of each visible GPU or MIG instance. Empty if the driver reports an error.
    """
    gpu_count, handle = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(gpu_count)):
        return []
    uuids, uuid = [], ctypes.create_string_buffer(UUID_BYTES)
    for index in range(gpu_count.value):
        if driver.cuDeviceGet(ctypes.pointer(handle), index):
            return []
        if driver.cuDeviceGetUuid_v2(uuid, handle):
            return []
        uuids.append(uuid.raw.hex())
    return uuids


def assign_gpus(uuids_by_rank: Sequence[Sequence[str]], rank: int) -> list[int]:
    """Divide GPUs equally among the processes to which they are visible.

    Parameters
    ----------
    uuids_by_rank : sequence of sequence of str
        UUIDs of the GPUs visible to each process.
    rank : int
        Rank of this process, which must have at least one visible GPU.

    Returns
    -------
    list of int
        CUDA device indices for this process.

    Raises
    ------
    InputError
        If processes outnumber their GPUs, or if their visible GPUs overlap only in part.
    """
    visible = set(uuids := uuids_by_rank[rank])
    peers = [peer for peer, other in enumerate(uuids_by_rank) if visible.intersection(other)]
    if len(peers) > len(visible) or any(set(uuids_by_rank[peer]) != visible for peer in peers):
        raise InputError(
            f"--distributed cannot divide the {format_count(len(visible), 'GPU')} visible to rank "
            f"{rank} among the ranks {peers}. Start at most one process per GPU, with identical "
            "or disjoint values of CUDA_VISIBLE_DEVICES on each host."
        )
    gpus_per_process = len(visible) // len(peers)
    start = peers.index(rank) * gpus_per_process
    assigned = uuids_by_rank[peers[0]][start : start + gpus_per_process]
    return sorted(uuids.index(uuid) for uuid in assigned)


def claim_gpus(uuids: Sequence[str]) -> None:
    """Restrict JAX to this process's share of its visible GPUs.

    Every process must call this after ``jax.distributed.initialize`` and before it uses a device.

    Parameters
    ----------
    uuids : sequence of str
        Result of `find_assignable_gpus`. If it is empty, JAX's configuration is unchanged.
    """
    # The public collectives would initialize the backend, and so open every GPU.
    from jax._src.distributed import global_state

    client, rank = global_state.client, global_state.process_id
    assert client is not None
    client.key_value_set(f"dpjax/gpus/{rank}", json.dumps(uuids))
    if uuids:
        uuids_by_rank = [
            json.loads(client.blocking_key_value_get(f"dpjax/gpus/{peer}", EXCHANGE_TIMEOUT_MS))
            for peer in range(global_state.num_processes)
        ]
        indices = assign_gpus(uuids_by_rank, rank)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, indices)))
