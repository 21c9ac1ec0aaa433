import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import dpjax
from tests.fits import FRAME

CHECK_SCRIPT = """
import sys
import jax
port, rank, *names = sys.argv[1:]
if port:
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(rank),
        cluster_detection_method="deactivate", coordinator_bind_address=address,
    )
from tests.runtime.sharded import CHECKS
for name in names:
    CHECKS[name]()
    print("passed", name, flush=True)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(arguments, devices=1):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def outputs(processes):
    try:
        return [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def mark_long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    "names",
    [
        "vi slice",
        *map(
            mark_long,
            [
                "moves walker",
                "missing custom",
                "discount collapsed",
                "vi-staged vi-mixed chains communication",
            ],
        ),
    ],
)
def test_four_devices(names):
    (output,) = outputs([start(["-c", CHECK_SCRIPT, "", "", *names.split()], devices=4)])
    assert output.count("passed ") == len(names.split()), output


@pytest.mark.long
def test_two_processes():
    port, names = free_port(), ["different", "vi", "vi-staged", "slice", "chains"]
    for output in outputs([start(["-c", CHECK_SCRIPT, port, rank, *names]) for rank in (0, 1)]):
        assert output.count("passed ") == len(names), output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "columns"}, "shard must be one of"),
        ({"device": []}, "must hold JAX devices"),
        ({"device": jax.devices()[:1] * 2}, "must be different"),
        ({"resume": True}, "needs the checkpoint"),
    ],
)
def test_invalid_device_options_are_rejected(options, message):
    with pytest.raises(dpjax.InputError, match=message):
        dpjax.fit(FRAME, **options)
