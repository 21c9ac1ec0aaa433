"""The caches of a test run, for the tests and for the docstring examples."""

import os
import tempfile

import jax
import pytest


def pytest_configure(config: pytest.Config) -> None:
    """Workers and subprocesses share what they compile, for the length of one run."""
    for variable in ("DPJAX_CACHE", "JAX_COMPILATION_CACHE_DIR"):
        if variable not in os.environ:
            directory = tempfile.TemporaryDirectory(prefix="dpjax-tests-")
            config.add_cleanup(directory.cleanup)
            os.environ[variable] = directory.name
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
