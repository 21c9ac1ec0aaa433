"""Full disks, killed writers and corrupt cache entries."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import dpjax
from dpjax._utils.files import write_atomically
from dpjax.cli import output, task
from dpjax.cli.main import main
from dpjax.storage.archive import save_many
from tests.fits import SAVED

resource = pytest.importorskip("resource")

KILLED_WRITER_SCRIPT = """
import os, signal, sys
from dpjax._utils.files import write_atomically
with write_atomically(sys.argv[1], True) as first, write_atomically(sys.argv[2], True):
    first.write_text("partial")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@contextmanager
def limit_file_size(max_bytes):
    """Make writes beyond this size fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def run_script(script, *arguments, **environment):
    return subprocess.run(
        [sys.executable, "-c", script, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def post():
    return dpjax.load(SAVED / "vi-1.nc")


@pytest.fixture
def run_fit(post, tmp_path, monkeypatch):
    """Run the command into ``tmp_path``, with a saved result instead of a fit."""
    monkeypatch.setattr(task, "fit", lambda *_, **__: post)
    data = dpjax.datasets.path("faithful")
    return lambda: main(["fit", str(data), "--out", str(tmp_path), "--overwrite"])


@pytest.mark.parametrize(
    ("max_bytes", "file_name"),
    [(500, "summary.json"), (8000, "posterior.nc"), (30_000, "posterior.nc")],
)
def test_a_full_disk_gives_one_message_and_keeps_earlier_results(
    run_fit, tmp_path, capsys, max_bytes, file_name
):
    assert run_fit() == 0
    (tmp_path / "summary.json").write_text("earlier")
    expected = read_files(tmp_path)
    capsys.readouterr()
    with limit_file_size(max_bytes):
        status = run_fit()
    message = f"dpjax: Cannot write {tmp_path / file_name}: {os.strerror(errno.EFBIG)}.\n"
    assert (status, capsys.readouterr().err) == (2, message)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("file_name", ["posterior.nc", "posteriors.zip", "rows.csv"])
def test_a_failed_write_names_the_file_and_keeps_its_content(post, tmp_path, file_name):
    (path := tmp_path / file_name).write_text("earlier")
    write = {
        "posterior.nc": lambda: post.save(path, overwrite=True),
        "posteriors.zip": lambda: save_many({"a": post}, path, overwrite=True),
        "rows.csv": lambda: output.write_csv(path, {"x": range(10_000)}, overwrite=True),
    }[file_name]
    with pytest.raises(OSError) as raised, limit_file_size(4000):
        write()
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))
    assert read_files(tmp_path) == {file_name: b"earlier"}


def test_only_the_temporary_directories_of_dead_processes_are_removed(run_fit, tmp_path):
    run_script(KILLED_WRITER_SCRIPT, tmp_path / "a.txt", tmp_path / "b.txt")
    assert len(list(tmp_path.glob(".dpjax-*"))) == 2
    with write_atomically(tmp_path / "a.txt", False) as temporary_path:
        temporary_path.write_text("complete")
        assert len(list(tmp_path.glob(".dpjax-*"))) == 2  # Its own, and the stale one of b.txt.
        (tmp_path / ".dpjax-notes").mkdir()
        # Left by a process that was killed before it took the lock.
        (tmp_path / ".dpjax-abcd1234").mkdir()
        os.utime(tmp_path / ".dpjax-abcd1234", (0, 0))
        assert run_fit() == 0
    assert set(os.listdir(tmp_path)) == {"a.txt", ".dpjax-notes", *output.FILES}
    assert (tmp_path / "a.txt").read_text() == "complete"


def test_concurrent_writers_do_not_remove_each_others_directories(tmp_path):
    def write_number(number):
        with write_atomically(tmp_path / "x.txt", True) as temporary_path:
            temporary_path.write_text(str(number))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(write_number, range(200)))
    assert int((tmp_path / "x.txt").read_text()) in range(200)
