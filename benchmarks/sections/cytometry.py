"""Default VI to convergence on flow cytometry data, compared with scikit-learn."""

from collections.abc import Iterator
from pathlib import Path

import dpjax
from benchmarks.measure import Result, time_call, time_warm_and_compilation
from benchmarks.peers import scikit
from benchmarks.sections.real import split_rows


def run(directory: Path, peer_components: int) -> Iterator[Result]:
    train, held_out, _ = split_rows(directory / "hipc_cytometry.parquet")
    seconds, compile_seconds, posterior = time_warm_and_compilation(
        lambda: dpjax.fit(train, method="vi"), 2
    )
    peer_seconds, peer = time_call(scikit.fit, train, peer_components, max_iter=1000)
    quality = (
        f"held-out density {posterior.log_density(held_out).mean():.3f}; scikit-learn "
        f"{scikit.compute_log_density(peer, held_out).mean():.3f} after {peer.n_iter_} iterations"
    )
    yield Result(
        "VI to convergence, cytometry",
        seconds,
        "s",
        "scikit-learn",
        peer_seconds,
        compile_seconds,
        quality,
    )
