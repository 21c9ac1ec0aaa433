"""The host memory that this process can still allocate."""

import psutil

from dpjax._utils.cgroups import read_memory_limit


def measure_available_memory() -> float:
    """Measure the free memory and swap space, within any cgroup limit.

    Returns
    -------
    float
        The size in bytes.
    """
    free_bytes = psutil.virtual_memory().available + psutil.swap_memory().free
    return max(min(free_bytes, read_memory_limit() - psutil.Process().memory_info().rss), 0)
