"""The Makefile's choice of interpreter, with mock interpreters on ``PATH``."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
VERSION = (ROOT / ".python-version").read_text().strip()
MAKE = shutil.which("make")
pytestmark = pytest.mark.skipif(MAKE is None, reason="make is not installed")


def create_interpreter(path, exit_status):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\nexit {exit_status}\n")
    path.chmod(0o755)


@pytest.fixture
def run_make(tmp_path):
    """Print the commands of ``make demo``, given a failing shim and an unusable ``.venv``."""
    for name in ("Makefile", ".python-version", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    create_interpreter(tmp_path / "shims" / f"python{VERSION}", 127)
    create_interpreter(tmp_path / ".venv/bin/python", 1)
    (tmp_path / ".venv/pyvenv.cfg").touch()
    (tmp_path / ".venv/.installed").touch()
    (tmp_path / "shims/cat").symlink_to(shutil.which("cat"))
    environment = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/shims:{tmp_path}/bin"}
    return lambda *arguments: subprocess.run(
        [MAKE, "--dry-run", "demo", *arguments],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )


def test_the_environment_is_recreated_with_the_first_working_interpreter(run_make, tmp_path):
    create_interpreter(interpreter := tmp_path / "bin" / f"python{VERSION}", 0)
    commands = run_make().stdout
    assert commands.startswith(f'"{interpreter}" -m venv --clear .venv\n')
    assert "pip install" in commands


def test_a_missing_interpreter_is_reported_in_one_line(run_make):
    process = run_make()
    assert process.returncode != 0 and process.stdout == ""
    assert f"Install Python {VERSION}" in process.stderr and process.stderr.count("\n") == 1


def test_a_directory_chosen_by_the_user_is_not_cleared(run_make):
    process = run_make("VENV=shims")
    assert process.stdout == "" and "VENV=shims is not a Python" in process.stderr
