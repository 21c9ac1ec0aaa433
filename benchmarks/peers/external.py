"""Peers that need an interpreter of their own: bnpy, BNPmix, NIMBLE and salso.

DPJAX_BNPY_PYTHON, DPJAX_BNPMIX_RSCRIPT, DPJAX_NIMBLE_RSCRIPT and DPJAX_SALSO_RSCRIPT name the
interpreters; the R ones default to `Rscript`. Times are wall-clock seconds measured inside the
peer's process, so they leave out start-up and the exchange of data.

The samplers share one model: a Dirichlet process of fixed concentration `alpha`, with
Σ ~ InverseWishart(df, scale_matrix) in SciPy's convention and μ ~ N(mean, Σ / kappa).
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Labels = NDArray[np.int32]

_SCRIPTS = Path(__file__).resolve().parent
# How a script says that its package is not installed.
_MISSING_STATUS = 77


class PeerMissingError(Exception):
    """A peer's interpreter or package is not installed."""


def run_bnpy(x: ArrayLike, *, components: int = 50, seed: int) -> tuple[float, Labels]:
    """Fit full-covariance Gaussians by memoized VI, and return (seconds, labels)."""
    rows = _as_rows(x)
    outputs = _run_script(
        "DPJAX_BNPY_PYTHON",
        "run_bnpy.py",
        x=rows,
        columns=rows.shape[1],
        components=components,
        seed=seed,
    )
    return outputs["seconds"].item(), outputs["labels"].astype(np.int32)


def run_bnpmix(
    x: ArrayLike,
    *,
    mean: ArrayLike,
    kappa: float,
    df: float,
    scale_matrix: ArrayLike,
    alpha: float,
    method: Literal["MAR", "SLI"],
    warmup: int,
    draws: int,
    seed: int,
) -> tuple[float, Labels]:
    """Run the marginal or the slice sampler, and return (seconds, partitions).

    `seconds` includes the warm-up. `partitions` is (draws, n), and its labels may have gaps.
    A scalar `mean` is a constant vector, and a scalar `scale_matrix` a multiple of the identity.

    With d > 1 columns BNPmix requires df > d + 1, and "MAR" (as of 1.2.3) is slightly biased: it
    draws a new cluster's covariance with too large a scale matrix. Time it, but do not take it as
    the reference posterior.
    """
    rows = _as_rows(x)
    n, d = rows.shape
    scale = np.asarray(scale_matrix)
    outputs = _run_script(
        "DPJAX_BNPMIX_RSCRIPT",
        "run_bnpmix.R",
        method,
        x=rows,
        mean=np.broadcast_to(mean, d),
        kappa=kappa,
        df=df,
        scale_matrix=scale * np.eye(d) if scale.ndim == 0 else scale.reshape(d, d),
        alpha=alpha,
        warmup=warmup,
        draws=draws,
        seed=seed,
    )
    return outputs["seconds"].item(), outputs["partitions"].astype(np.int32).reshape(draws, n)


def run_nimble(
    x: ArrayLike,
    *,
    mean: float,
    kappa: float,
    df: float,
    scale_matrix: float,
    alpha: float,
    warmup: int,
    draws: int,
    seed: int,
) -> tuple[float, float, NDArray[np.int32]]:
    """Run the conjugate CRP sampler on one column: (seconds, compile_seconds, num_clusters).

    `seconds` includes the warm-up; `compile_seconds` covers building the model and compiling it.
    """
    rows = _as_rows(x)
    if rows.shape[1] != 1:
        raise ValueError(f"the NIMBLE model takes one column, not {rows.shape[1]}")
    outputs = _run_script(
        "DPJAX_NIMBLE_RSCRIPT",
        "run_nimble.R",
        x=rows,
        mean=mean,
        kappa=kappa,
        df=df,
        scale_matrix=scale_matrix,
        alpha=alpha,
        warmup=warmup,
        draws=draws,
        seed=seed,
    )
    num_clusters = outputs["num_clusters"].astype(np.int32)
    return outputs["seconds"].item(), outputs["compile_seconds"].item(), num_clusters


def run_salso(draws: ArrayLike, loss: Literal["vi", "binder"]) -> tuple[float, Labels]:
    """Minimize the expected loss over (draws, n) partitions, and return (seconds, labels).

    salso's defaults are 16 runs, spread over every core.
    """
    partitions = _as_rows(draws)
    outputs = _run_script(
        "DPJAX_SALSO_RSCRIPT", "run_salso.R", loss, draws=partitions, columns=partitions.shape[1]
    )
    return outputs["seconds"].item(), outputs["labels"].astype(np.int32)


def _as_rows(x: ArrayLike) -> NDArray[np.float64]:
    rows = np.asarray(x, dtype=np.float64)
    return rows.reshape(len(rows), -1)


def _run_script(
    variable: str, script: str, *arguments: str, **inputs: ArrayLike
) -> dict[str, NDArray[np.float64]]:
    """Run `script` under the interpreter that `variable` names, and return what it wrote, flat.

    Each value is a file of row-major doubles, under in/ or out/ of the script's working directory:
    a format that R reads without any package.
    """
    is_r = script.endswith(".R")
    name = os.environ.get(variable) or ("Rscript" if is_r else None)
    if name is None:
        raise PeerMissingError(f"{variable} is not set")
    interpreter = shutil.which(name)
    if interpreter is None:
        raise PeerMissingError(f"{name} was not found; set {variable}")
    # An R script has no dependable way to find a file compared with it.
    helpers = [str(_SCRIPTS / "exchange.R")] if is_r else []
    command = [os.path.abspath(interpreter), str(_SCRIPTS / script), *helpers, *arguments]

    with tempfile.TemporaryDirectory() as directory:
        input_directory, output_directory = Path(directory, "in"), Path(directory, "out")
        input_directory.mkdir()
        output_directory.mkdir()
        for key, value in inputs.items():
            np.asarray(value, dtype=np.float64).tofile(input_directory / key)
        process = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, errors="replace"
        )
        if process.returncode == _MISSING_STATUS:
            raise PeerMissingError(f"{process.stderr.strip()} for {interpreter}; set {variable}")
        if process.returncode != 0:
            raise RuntimeError(
                f"{script} exited with status {process.returncode}:\n{process.stderr}"
            )
        return {path.name: np.fromfile(path) for path in output_directory.iterdir()}
