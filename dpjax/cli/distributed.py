"""``--distributed``: coordination of the processes of a multi-process fit."""

import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils

from dpjax._utils.text import escape_control_characters
from dpjax.cli import gpus
from dpjax.errors import InputError


@contextmanager
def join_cluster(
    spec: str | None,
    device: str | None,
    find_gpus: Callable[[str | None], list[str]] = gpus.find_assignable_gpus,
) -> Iterator[None]:
    """Run the block as one process of a distributed fit, with its own GPUs.

    Parameters
    ----------
    spec : str or None
        "HOST:PORT,PROCESSES,RANK"; an empty string for a cluster that JAX detects; or None for a
        fit in a single process.
    device : str or None
        Platform requested for the fit.
    find_gpus : callable
        Returns the UUIDs of the GPUs that this process can use on the platform ``device``.
    """
    if spec is None:
        yield
        return
    _initialize_distributed(spec)
    try:
        gpus.claim_gpus(find_gpus(device))
        yield
    except BaseException as error:
        if not jax.distributed.is_initialized():
            raise
        if isinstance(error, InputError | OSError):
            print(f"dpjax: {escape_control_characters(str(error))}", file=sys.stderr, flush=True)
        else:
            cause = traceback.format_exception_only(error)[0].splitlines()[0]
            print(
                f"dpjax: Interrupted, or disconnected from another process "
                f"({escape_control_characters(cause, 300)}). Restart all processes with --resume.",
                file=sys.stderr,
                flush=True,
            )
        # A normal exit would deadlock: it waits for processes that are waiting for this one.
        os._exit(2 if isinstance(error, InputError | OSError) else 1)


def _initialize_distributed(spec: str) -> None:
    # The preemption service would replace the SIGTERM handler.
    jax.config.update("jax_enable_preemption_service", False)
    match = re.fullmatch(r"(.+:\d+),(\d+),(\d+)", spec)
    if spec and not (match and int(match[3]) < int(match[2])):
        raise InputError(
            "--distributed takes HOST:PORT,PROCESSES,RANK, such as node0:7700,2,0, with ranks "
            f"from 0, not {spec!r}. Omit the value under Slurm or on a TPU pod."
        )
    try:
        if match:
            address, process_count, rank = match[1], int(match[2]), int(match[3])
            jax.distributed.initialize(
                address,
                process_count,
                rank,
                cluster_detection_method="deactivate",
                coordinator_bind_address=address,
            )
        else:
            jax.distributed.initialize()
    except ValueError as error:
        raise InputError(f"--distributed found no cluster: {error}") from None


def wait_for_processes() -> None:
    """Wait for the other processes, if there are any."""
    if jax.distributed.is_initialized():
        multihost_utils.sync_global_devices("dpjax")


def broadcast_flag(flag: bool) -> bool:
    """Share the first process's decision, as the others may see different files.

    Parameters
    ----------
    flag : bool
        This process's value.

    Returns
    -------
    bool
        The first process's value.
    """
    return bool(multihost_utils.broadcast_one_to_all(np.int32(flag)))


def leave_cluster() -> None:
    """Disconnect, so that the other processes can exit while the first writes the results."""
    if jax.distributed.is_initialized():
        jax.distributed.shutdown()
