"""The run settings that all inference drivers share."""

from dataclasses import dataclass, replace
from typing import Self

from dpjax._utils.validation import check_count
from dpjax.runtime.checkpoints import NO_CHECKPOINTS, Checkpoints
from dpjax.runtime.progress import Progress

MAX_CHAINS, MAX_SWEEPS = 65_536, 10**9


@dataclass(frozen=True)
class Schedule:
    """The run-length arguments of ``fit``. For VI, ``chains`` is the number of restarts."""

    chains: int
    warmup: int | None
    draws: int | None
    thin: int
    max_sweeps: int | None


@dataclass(frozen=True)
class FitContext:
    """The settings and services of a run that do not depend on the model or the method.

    Parameters
    ----------
    schedule : Schedule
        The numbers of chains, warm-up sweeps and draws.
    seed : int
        The seed from which all random streams are derived.
    progress : Progress
        The progress display.
    checkpoints : Checkpoints
        Saves and restores the state of the run. The default saves nothing.
    """

    schedule: Schedule
    seed: int
    progress: Progress
    checkpoints: Checkpoints = NO_CHECKPOINTS

    def replace_chain_count(self, chain_count: int) -> Self:
        """Return the same context with ``chain_count`` chains or restarts."""
        return replace(self, schedule=replace(self.schedule, chains=chain_count))


def check_schedule(
    chains: int, warmup: int | None, draws: int | None, thin: int, max_sweeps: int | None, seed: int
) -> tuple[Schedule, int]:
    """Validate the run-length arguments and the seed of ``fit``.

    Parameters
    ----------
    chains, warmup, draws, thin, max_sweeps, seed
        As in ``dpjax.fit``.

    Returns
    -------
    tuple of (Schedule, int)
        The schedule and the seed.

    Raises
    ------
    InputError
        If an argument is not an integer in its permitted range.
    """
    chains = check_count("chains", chains, 1, MAX_CHAINS)
    seed, thin = check_count("seed", seed, 0), check_count("thin", thin, 1, MAX_SWEEPS)
    if warmup is not None:
        warmup = check_count("warmup", warmup, 0, MAX_SWEEPS)
    if draws is not None:
        draws = check_count("draws", draws, 1, MAX_SWEEPS // thin)
    if max_sweeps is not None:
        max_sweeps = check_count("max_sweeps", max_sweeps, 1, MAX_SWEEPS)
    return Schedule(chains, warmup, draws, thin, max_sweeps), seed
