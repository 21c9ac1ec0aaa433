"""One EM iteration of the Gaussian mixture packages that run on a GPU."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from benchmarks.device.timings import generate_rows
from benchmarks.measure import Result, time_per_step

type RunIterations = Callable[[int], object]


def time_peer_iteration(peer: str, shape: list[int]) -> Iterator[Result]:
    """Time an iteration with full covariances, on rows that are already on the device.

    ``peer`` is ``"scikit-learn"``, ``"torchgmm"`` or ``"gmmx"``; one that is missing is skipped.
    """
    name = f"{peer} iteration"
    if jax.default_backend() != "gpu":
        yield Result(name, None, "ms", quality="skipped: no GPU")
        return
    try:
        run_iterations = PEERS[peer](generate_rows(shape)[0], shape[2])
    except ImportError as error:
        yield Result(name, None, "ms", quality=f"skipped: {error.name} is not installed")
        return
    yield Result(name, 1e3 * time_per_step(run_iterations, 1, 4, 1)[0], "ms")


def _prepare_scikit_learn(x: np.ndarray, component_count: int) -> RunIterations:
    import sklearn
    import torch
    from sklearn.mixture import GaussianMixture

    sklearn.set_config(array_api_dispatch=True)
    tensor = torch.asarray(x, device="cuda")

    def run_iterations(count: int) -> None:
        options = dict(max_iter=count, tol=0, init_params="random")
        GaussianMixture(component_count, **options).fit(tensor)
        torch.cuda.synchronize()

    return run_iterations


def _prepare_torchgmm(x: np.ndarray, component_count: int) -> RunIterations:
    import torch
    from torchgmm.bayes import GaussianMixture

    tensor = torch.asarray(x, device="cuda")

    def run_iterations(count: int) -> None:
        trainer = dict(max_epochs=count, accelerator="gpu", devices=1, enable_progress_bar=False)
        GaussianMixture(
            component_count,
            covariance_type="full",
            init_strategy="random",
            convergence_tolerance=0,
            trainer_params=trainer,
        ).fit(tensor)
        torch.cuda.synchronize()

    return run_iterations


def _prepare_gmmx(x: np.ndarray, component_count: int) -> RunIterations:
    from gmmx import EMFitter, GaussianMixtureModelJax

    rows = jax.device_put(x)
    covariance = np.cov(x[:10_000].T).astype(x.dtype)
    model = GaussianMixtureModelJax.from_squeezed(
        means=rows[:component_count],
        covariances=np.tile(covariance, (component_count, 1, 1)),
        weights=np.full(component_count, 1 / component_count, x.dtype),
    )
    return lambda count: EMFitter(max_iter=count, tol=-1).fit(rows, model).n_iter.item()


PEERS = {
    "scikit-learn": _prepare_scikit_learn,
    "torchgmm": _prepare_torchgmm,
    "gmmx": _prepare_gmmx,
}
