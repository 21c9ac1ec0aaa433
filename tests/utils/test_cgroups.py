"""Limits read from mock cgroup hierarchies."""

import math

import pytest

from dpjax._utils.cgroups import read_cpu_quota, read_memory_limit

V2_MOUNT = "30 24 0:26 / {root}/unified rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "31 24 0:27 {subtree} {root}/memory rw - cgroup cgroup rw,memory\n"
    "32 24 0:28 {subtree} {root}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 24 0:29 {subtree} {root}/cpuset rw - cgroup cgroup rw,cpuset\n"
)
V1_CGROUPS = "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n2:cpuset:/other\n0::/\n"
LAYOUTS = {
    "version 2, limits on an ancestor": {
        "cgroup": "0::/job/step\n",
        "mountinfo": V2_MOUNT,
        "unified/job/memory.max": "2000\n",
        "unified/job/cpu.max": "150000 100000\n",
        "unified/job/step/memory.max": "max\n",
        "unified/job/step/cpu.max": "max 100000\n",
    },
    "version 2, cgroup namespace": {
        "cgroup": "0::/\n",
        "mountinfo": V2_MOUNT,
        "unified/memory.max": "2000\n",
        "unified/cpu.max": "75000 50000\n",
    },
    "version 1 beside version 2": {
        "cgroup": V1_CGROUPS,
        "mountinfo": V1_MOUNTS.replace("{subtree}", "/") + V2_MOUNT,
        "memory/memory.limit_in_bytes": "9223372036854771712\n",
        "memory/job/memory.limit_in_bytes": "2000\n",
        "memory/job/step/memory.limit_in_bytes": "3000\n",
        "memory/other/memory.limit_in_bytes": "1\n",
        "cpu,cpuacct/job/cpu.cfs_quota_us": "-1\n",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
        "cpu,cpuacct/job/step/cpu.cfs_quota_us": "150000\n",
        "cpu,cpuacct/job/step/cpu.cfs_period_us": "100000\n",
    },
    "version 1, mounted subtree": {
        "cgroup": V1_CGROUPS,
        "mountinfo": V1_MOUNTS.replace("{subtree}", "/job/step"),
        "memory/memory.limit_in_bytes": "2000\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "150000\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_lowest_limits_are_read(layout, tmp_path):
    for name, content in LAYOUTS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content.format(root=tmp_path))
    assert read_memory_limit(tmp_path) == 2000
    assert read_cpu_quota(tmp_path) == 1.5


def test_a_system_without_cgroups_has_no_limits(tmp_path):
    assert read_memory_limit(tmp_path) == read_cpu_quota(tmp_path) == math.inf
