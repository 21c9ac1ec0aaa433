"""Files larger than memory, sorted by cluster: time, peak memory and held-out density."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import special, stats

import dpjax
from benchmarks.measure import Result, read_peak_memory, run_in_new_process, time_call

WRITTEN_ROWS, HELD_OUT_ROWS = 1 << 20, 200_000
MAX_BYTES, MAX_DENSITY_LOSS = 2e9, 0.01


class TrueMixture:
    """Clusters like those of ``dpjax simulate``, and then ``rare`` ones of so many rows each."""

    def __init__(self, rows: int, columns: int, clusters: int, rare: list[int]) -> None:
        rng, count = np.random.default_rng(0), clusters + len(rare)
        weights = np.geomspace(10, 1, clusters)
        self.sizes = np.r_[rng.multinomial(rows - sum(rare), weights / weights.sum()), rare]
        self.means = rng.normal(0, 3, (count, columns))
        axes = np.linalg.qr(rng.standard_normal((count, columns, columns)))[0]
        self.roots = axes * np.sqrt(rng.uniform(0.3, 1.5, (count, 1, columns)))

    def generate_chunks(self, sizes: np.ndarray, seed: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(seed)
        for size, mean, root in zip(sizes, self.means, self.roots, strict=True):
            for start in range(0, size, WRITTEN_ROWS):
                x = rng.standard_normal((min(WRITTEN_ROWS, size - start), len(mean)), np.float32)
                yield x @ root.T.astype(np.float32) + mean.astype(np.float32)

    def compute_log_density(self, x: np.ndarray) -> np.ndarray:
        each = [
            stats.multivariate_normal(mean, root @ root.T).logpdf(x)
            for mean, root in zip(self.means, self.roots, strict=True)
        ]
        return special.logsumexp(each, 0, self.sizes[:, None] / self.sizes.sum())


def _write_files(mixture: TrueMixture, npy: Path, parquet: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    shape = int(mixture.sizes.sum()), mixture.means.shape[1]
    schema = pyarrow.schema([(f"x{column}", pyarrow.float32()) for column in range(shape[1])])
    with (
        open(npy, "wb") as file,
        pyarrow.parquet.ParquetWriter(parquet, schema, use_dictionary=False) as writer,
    ):
        header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for x in mixture.generate_chunks(mixture.sizes, seed=1):
            file.write(x.data)
            writer.write_table(pyarrow.table(list(x.T.copy()), schema=schema))


def _measure_fit(
    path: Path, method: str, new: np.ndarray
) -> tuple[float, float, dpjax.Posterior, float]:
    """Seconds, peak bytes (on Linux), the result, and its mean held-out log density."""
    seconds, posterior = time_call(dpjax.fit, dpjax.stream_file(path), method=method)
    seconds += time_call(posterior.summary)[0]
    density = float(posterior.log_density(new).mean())
    return seconds, read_peak_memory(), posterior, density


def run(rows: int, columns: int, clusters: int, rare: list[int]) -> Iterator[Result]:
    mixture = TrueMixture(rows, columns, clusters, rare)
    counts = np.random.default_rng(2).multinomial(HELD_OUT_ROWS, mixture.sizes / rows)
    new = np.concatenate(list(mixture.generate_chunks(counts, seed=3)))
    best = mixture.compute_log_density(new).mean()
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "x.npy"), Path(directory, "x.parquet")
        _write_files(mixture, *paths)
        for path, method in ((path, method) for path in paths for method in ("vi", "svi")):
            seconds, peak, posterior, density = run_in_new_process(_measure_fit, path, method, new)
            assert posterior.elbo is not None
            found, passes = posterior.clusters.parameters["mean"].value, len(posterior.elbo)
            distances = np.linalg.norm(mixture.means[:, None] - found, axis=2).min(1)
            quality = (
                f"peak {peak / 1e9:.2f} GB for a file of {path.stat().st_size / 1e9:.2f} GB; "
                f"held-out density {density - best:+.5f} from the truth; {len(found)} clusters "
                f"for {len(distances)}, "
                f"with {np.sum(distances[clusters:] < 1)} of {len(rare)} rare ones; "
                f"{passes} passes; converged: {posterior.converged}"
            )
            description = f"n {rows:,}, d {columns}, {path.suffix}, {method}, with compilation"
            failed = peak > MAX_BYTES or not abs(density - best) < MAX_DENSITY_LOSS
            yield Result(description, seconds, "s", quality=quality, failed=bool(failed))
