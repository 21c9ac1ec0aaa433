"""Memory limits and CPU quotas of Linux control groups (cgroups), versions 1 and 2.

Containers, systemd and Slurm set them on the process's cgroup or on one of its ancestors.
"""

import math
from collections.abc import Iterator
from pathlib import Path

PROC_DIRECTORY = Path("/proc/self")


def read_memory_limit(proc_directory: Path = PROC_DIRECTORY) -> float:
    """Read the lowest memory limit that applies to a process.

    Parameters
    ----------
    proc_directory : Path
        Directory with the process's ``cgroup`` and ``mountinfo`` files.

    Returns
    -------
    float
        The limit in bytes, or infinity if there is none.
    """
    limits = [
        int(value)
        for directory in _find_cgroup_directories(proc_directory, "memory")
        for value in _read_text(directory / "memory.max").split()
        + _read_text(directory / "memory.limit_in_bytes").split()
        if value.isdigit()
    ]
    return min(limits, default=math.inf)


def read_cpu_quota(proc_directory: Path = PROC_DIRECTORY) -> float:
    """Read the lowest CPU quota that applies to a process.

    Parameters
    ----------
    proc_directory : Path
        Directory with the process's ``cgroup`` and ``mountinfo`` files.

    Returns
    -------
    float
        CPU time allowed per unit of elapsed time, or infinity if there is no quota.
    """
    quotas = []
    for directory in _find_cgroup_directories(proc_directory, "cpu"):
        values = _read_text(directory / "cpu.max").split() or [
            _read_text(directory / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")
        ]
        # An unlimited quota is "max" in version 2 and -1 in version 1.
        if all(value.isdigit() for value in values):
            quotas.append(int(values[0]) / int(values[1]))
    return min(quotas, default=math.inf)


def _find_cgroup_directories(proc_directory: Path, controller: str) -> Iterator[Path]:
    """Yield the directories of the process's cgroup and its ancestors for one controller."""
    cgroup_paths = {}
    for line in _read_text(proc_directory / "cgroup").splitlines():
        hierarchy_id, controllers, path = line.split(":", 2)
        if hierarchy_id == "0":
            cgroup_paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            cgroup_paths["cgroup"] = Path(path)
    for line in _read_text(proc_directory / "mountinfo").splitlines():
        fields = line.split(" ")
        mount_root, mount_point, filesystem, options = fields[3], fields[4], fields[-3], fields[-1]
        if filesystem == "cgroup" and controller not in options.split(","):
            continue
        # A container without a cgroup namespace mounts only a subtree of the hierarchy.
        if (cgroup_path := cgroup_paths.get(filesystem)) and cgroup_path.is_relative_to(mount_root):
            relative_path = cgroup_path.relative_to(mount_root)
            for ancestor in (relative_path, *relative_path.parents):
                yield Path(mount_point, ancestor)


def _read_text(path: Path) -> str:
    """Return the file's text, or an empty string if it is missing or unreadable."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
