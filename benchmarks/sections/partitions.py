"""The point estimate from Wade and Ghahramani's galaxy draws, compared with salso."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import Result, time_call
from benchmarks.peers.external import PeerMissingError, run_salso
from dpjax.partitions.distances import compute_distances
from dpjax.partitions.point_estimate import find_point_estimate


def run(directory: Path) -> Iterator[Result]:
    draws = np.load(directory / "galaxy_wade_draws.npz")["z"]
    for loss in ("vi", "binder"):
        seconds, labels = time_call(find_point_estimate, draws, loss)
        quality = f"expected loss {compute_distances(labels, draws, loss).mean():.6f}; salso "
        try:
            peer, labels = run_salso(draws, loss)
            quality += f"{compute_distances(labels, draws, loss).mean():.6f}"
        except PeerMissingError as missing:
            peer, quality = None, f"{quality}skipped: {missing}"
        yield Result(f"Point estimate, {loss} loss", seconds, "s", "salso", peer, None, quality)
