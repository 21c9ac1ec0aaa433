"""Timings of a device: single steps under each row pass, and whole fits."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import dpjax
from benchmarks.device.profile import profile_call
from benchmarks.measure import Result, time_warm_and_compilation
from benchmarks.reference.synthetic import simulate_gaussian_clusters
from benchmarks.sections import galaxy
from dpjax.kernels.row_pass.rows import Model, RowPass, Rows
from dpjax.kernels.vi import cavi
from dpjax.numerics.backend import Array
from dpjax.numerics.precision import SCORE_ERROR
from dpjax.runtime.compilation import compile_function
from dpjax.runtime.row_passes import create_fused_pass, supports_fused_pass
from dpjax.runtime.threads import use_engine_settings

# Two periods of the default sampler's split–merge moves.
STEP_COUNT = 16
GALAXY_THIN = 25
KEY = np.zeros(2, np.uint32)


def generate_rows(shape: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Generate float32 rows and their labels; ``shape`` counts rows, columns and clusters."""
    x, labels = simulate_gaussian_clusters(shape[0], shape[1], shape[2], seed=0)
    return x.astype(np.float32), labels


@compile_function(0)
def _run_steps(kernel: Any, states: Any, model: Model, rows: Rows) -> tuple[Any, jax.Array]:
    """Advance a batch of states, as the drivers do; also return whether any step was refused."""

    def advance(state: Any, index: jax.Array) -> tuple[Any, Array]:
        if isinstance(kernel, dpjax.VI):
            state, elbo_info = kernel.step(state, model, rows)
            return state, elbo_info.imprecise
        key = KEY + index.astype(jnp.uint32)
        state, info = kernel.step(key, state, model, rows, kernel.count_moves(index, False))
        return state, info.overflow | info.imprecise

    indices = jnp.arange(STEP_COUNT, dtype=jnp.int32)
    states, refused = jax.vmap(lambda state: jax.lax.scan(advance, state, indices))(states)
    return states, jnp.any(refused)


def time_steps(shape: list[int], method: str) -> Iterator[Result]:
    """Time a VI iteration or a slice sweep under each row pass, and check the fused pass."""
    (x, labels), device = generate_rows(shape), jax.devices()[0]
    kernel: Any = dpjax.VI() if method == "vi" else dpjax.Slice()
    name = "VI iteration" if method == "vi" else "Slice sweep"
    capacity = shape[2] if method == "vi" else shape[2] + 32
    row_passes = {"plain": RowPass()}
    if supports_fused_pass(device):
        row_passes["fused"] = create_fused_pass(device)
    model, rows = dpjax.prepare(x)
    final_states = {}
    with use_engine_settings(device):
        state = jax.jit(kernel.init, static_argnums=4)(KEY, model, rows, labels, capacity)
        states, model = jax.tree.map(lambda leaf: leaf[None], state), jax.device_put(model)
        for pass_name, row_pass in row_passes.items():
            arguments = kernel, states, model, rows._replace(row_pass=row_pass)
            seconds, compile_seconds, (final, refused) = time_warm_and_compilation(
                lambda arguments=arguments: jax.block_until_ready(_run_steps(*arguments))  # type: ignore[misc]
            )
            final_states[pass_name] = jax.tree.map(lambda leaf: np.asarray(leaf)[0], final)
            repeats = np.array_equal(final.stats, _run_steps(*arguments)[0].stats)
            yield Result(
                f"{name}, {pass_name} pass, {_format_shape(shape)}",
                1e3 * seconds / STEP_COUNT,
                "ms",
                compile_seconds=compile_seconds,
                quality="a step was refused" if refused else "" if repeats else "does not repeat",
                failed=bool(refused) or not repeats,
            )
    if "fused" in final_states:
        plain, fused = final_states["plain"], final_states["fused"]
        if method == "vi":
            difference = cavi.compute_elbo(fused, model) - cavi.compute_elbo(plain, model)
            error = abs(float(difference)) / len(x)
            unit, limit = "nats per row", dpjax.VI().tol
        else:
            # Both passes invert the same uniforms, so labels differ only where rounding decides.
            error = (fused.labels != plain.labels).ravel()[: len(x)].mean()
            unit, limit = "of the labels", SCORE_ERROR
        yield Result(f"{name}, fused against plain", float(error), unit, failed=not error < limit)


def time_whole_fit(shape: list[int]) -> Iterator[Result]:
    """Time a default VI fit, from a NumPy array to ``labels``."""
    x, _ = generate_rows(shape)
    seconds, compile_seconds, labels = time_warm_and_compilation(
        lambda: dpjax.fit(x, method="vi").labels, repeats=1
    )
    yield Result(
        f"VI fit with labels, {_format_shape(shape)}",
        seconds,
        "s",
        compile_seconds=compile_seconds,
        quality=f"{labels.max() + 1} clusters",
    )


def profile_whole_fit(shape: list[int]) -> Iterator[Result]:
    """Split the first and a later default VI fit, from a NumPy array to ``labels``, into phases."""
    x, _ = generate_rows(shape)
    for call in ("first call", "later call"):
        with profile_call() as profile:
            _ = dpjax.fit(x, method="vi").labels
        name = f"VI fit with labels, {call}"
        for phase, seconds in profile.seconds.items():
            yield Result(f"{name}: {phase}", seconds, "s")
        sent, fetched = sum(profile.bytes_to_device), sum(profile.bytes_to_host)
        yield Result(
            f"{name}: synchronizations",
            profile.synchronization_count,
            "waits",
            quality=f"{sent / 1e6:,.0f} MB to the device and {fetched / 1e6:,.0f} MB to the host, "
            f"for {x.nbytes / 1e6:,.0f} MB of rows",
        )


def time_galaxy(chains: int, draws: int) -> Iterator[Result]:
    """Measure the effective draws of K per second of a whole fit of the galaxy data."""
    rate, remark, compile_seconds = galaxy.measure_dpjax_rate(chains, draws, GALAXY_THIN)
    name = f"Galaxy, {chains:,} chains"
    yield Result(name, rate, "ESS/s", compile_seconds=compile_seconds, quality=remark)


def _format_shape(shape: list[int]) -> str:
    return f"n {shape[0]:,}, d {shape[1]}, K {shape[2]}"
