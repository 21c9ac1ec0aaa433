"""Whether a step's time grows linearly in n and K."""

from collections.abc import Iterator

from benchmarks import steps
from benchmarks.measure import Result
from benchmarks.reference.synthetic import simulate_gaussian_clusters


def run(base: list[int], others: list[list[int]]) -> Iterator[Result]:
    first: dict[str, float] = {}
    for rows, columns, clusters in [base, *others]:
        x, labels = simulate_gaussian_clusters(rows, columns, clusters, seed=0)
        size = steps.count_product_operations(rows, columns, clusters)
        count = 64 if [rows, columns, clusters] == base else 16
        timings = {
            "VI iteration": steps.time_vi_iteration(x, clusters, count, 1),
            "Slice sweep": steps.time_slice_sweep(x, labels, count, chains=2, repeats=1)[:2],
        }
        for name, (seconds, compile_seconds) in timings.items():
            relative = seconds / size / first.setdefault(name, seconds / size)
            description = f"{name}, n {rows:,}, d {columns}, K {clusters}"
            remark = f"{relative:.2f} times the first row's cost for each n K d²"
            yield Result(
                description, 1e3 * seconds, "ms", compile_seconds=compile_seconds, quality=remark
            )
