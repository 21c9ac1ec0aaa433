"""The truncated samplers and linear response, on two overlapping clusters."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import dpjax
from benchmarks import ess
from benchmarks.measure import Result, time_call, time_warm_and_compilation


def run(rows: int, sweeps: dict[str, int]) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows) + 2.5 * (rng.random(rows) < 0.4)
    fit = partial(dpjax.fit, x, prior=dpjax.FiniteMixture(2, alpha=2.0))
    for method, count in sweeps.items():
        thin = max(count // 2000, 1)
        first, _ = time_call(fit, method=method, warmup=1, draws=1)
        seconds, posterior = time_call(
            fit, method=method, warmup=200, draws=count // thin, thin=thin
        )
        means = np.sort(posterior.draws.atoms["mean"][..., 0], -1)
        rate, remark = ess.compute_rate(means[..., 1], seconds, thin=thin)
        description = f"n {rows:,}, draws of the upper mean by {method}"
        yield Result(description, rate, "ESS/s", compile_seconds=first, quality=remark)

    compute_response = partial(fit(method="vi").linear_response, components=True)
    seconds, compile_seconds, response = time_warm_and_compilation(compute_response)
    order = response.clusters.parameters["mean"].value[:, 0].argsort()
    corrected, plain = (
        " and ".join(f"{ratio:.2f}" for ratio in sd["mean"][order, 0] / means.std((0, 1)))
        for sd in (response.sd, response.mean_field_sd)
    )
    quality = f"sd of the means against {method}'s: {corrected}; mean-field {plain}"
    yield Result(
        f"n {rows:,}, linear response",
        seconds,
        "s",
        compile_seconds=compile_seconds,
        quality=quality,
    )
