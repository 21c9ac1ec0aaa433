"""GPUs divided among processes, with mock GPUs and a coordinator on loopback."""

from types import SimpleNamespace

import pytest

from dpjax import InputError
from dpjax.cli import gpus
from tests.runtime.test_sharding import free_port, outputs, start

PROCESS_SCRIPT = """
import sys, jax
from dpjax.cli import distributed
with distributed.join_cluster(sys.argv[1], None, find_gpus=lambda device: list("abcd")):
    print("visible devices:", jax.config.values["jax_cuda_visible_devices"])
    distributed.leave_cluster()
"""


@pytest.mark.parametrize(
    ("uuids_by_rank", "expected"),
    [
        pytest.param(["abcd", "abcd"], [[0, 1], [2, 3]], id="two processes on one host"),
        pytest.param(["ab", "cd"], [[0, 1], [0, 1]], id="one process per host"),
        pytest.param(["a", "b", "c"], [[0], [0], [0]], id="one GPU bound to each task"),
        pytest.param(["ab", "cd", "ab", "cd"], [[0], [0], [1], [1]], id="cyclic ranks"),
        pytest.param(["ab", "ba"], [[0], [0]], id="different device orders"),
        pytest.param(["abc", "abc"], [[0], [1]], id="equal shares"),
    ],
)
def test_each_process_gets_its_own_gpus(uuids_by_rank, expected):
    assert [gpus.assign_gpus(uuids_by_rank, rank) for rank in range(len(expected))] == expected


@pytest.mark.parametrize("uuids_by_rank", [["a", "a"], ["ab", "bc"]])
def test_gpus_that_cannot_be_divided_are_refused(uuids_by_rank):
    with pytest.raises(InputError, match=r"ranks \[0, 1\].*CUDA_VISIBLE_DEVICES"):
        gpus.assign_gpus(uuids_by_rank, 0)


def test_uuids_are_queried_from_the_driver():
    def write_integer(pointer, value=2):
        pointer[0] = value
        return 0

    def write_uuid(buffer, handle):
        buffer.raw = bytes([handle.value] * 16)
        return 0

    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=write_integer,
        cuDeviceGet=write_integer,
        cuDeviceGetUuid_v2=write_uuid,
    )
    assert gpus.query_gpu_uuids(driver) == ["00" * 16, "01" * 16]
    driver.cuInit = lambda flags: 100  # CUDA_ERROR_NO_DEVICE
    assert gpus.query_gpu_uuids(driver) == []


@pytest.mark.long
def test_processes_launched_by_hand_exchange_their_gpus():
    address = f"127.0.0.1:{free_port()}"
    first, second = outputs([start(["-c", PROCESS_SCRIPT, f"{address},2,{i}"]) for i in (0, 1)])
    assert "visible devices: 0,1\n" in first
    assert "visible devices: 2,3\n" in second
