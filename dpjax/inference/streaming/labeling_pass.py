"""A last pass that labels the rows of a streamed fit as its predictive distribution does.

q(z) scores a discrete value by E[log p], which for a rare value is far below log E[p]. It is then
certain that the row belongs with the other rows that have the value.
"""

import numpy as np

from dpjax.inference.streaming.driver import StreamingDriver, StreamingResult
from dpjax.numerics.random_sources import MeanRandomSource


def run_labeling_pass(driver: StreamingDriver, result: StreamingResult) -> StreamingResult:
    """Replace the last pass of ``result`` with one under the posterior mean parameters."""
    family, state, previous = driver.model.family, result.fit.state, result.data_pass
    stats = np.asarray(state.stats)
    atoms = family.sample_atoms(MeanRandomSource(np.random.default_rng(0)), state.hyper, stats)
    natural_parameters = np.array(family.compute_natural_parameters(atoms))
    natural_parameters[:, 0] += np.log(stats[:, 0].clip(min=1e-30) / stats[:, 0].sum())
    progress = driver.context.progress
    progress.start_phase("labeling", driver.chunks.row_count, "rows")
    data_pass = driver.assigner.run_data_pass(
        driver.chunks,
        natural_parameters,
        stats[:, 0],
        previous.dtype,
        previous.uniform_sample_count,
        progress.advance,
    )
    return result._replace(data_pass=data_pass)
