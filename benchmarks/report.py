"""Results as a Markdown table and as a plot."""

from pathlib import Path

from benchmarks.measure import Result

HEADER = "| Work | dpjax | Compiling | Against | Speedup | Quality |\n|---|---|---|---|---|---|"


def _format_value(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def format_row(result: Result) -> str:
    values = [
        result.work,
        _format_value(result.value, result.unit),
        _format_value(result.compile_seconds, "s"),
        ": ".join(filter(None, [result.peer, _format_value(result.peer_value, result.unit)])),
        _format_value(result.speedup, "×").replace(" ", ""),
        ("FAILED: " if result.failed else "") + result.quality,
    ]
    return f"| {' | '.join(values)} |"


def plot_speedups(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [r for r in results if r.speedup and not r.peer.startswith("dpjax")][::-1]
    figure = Figure(figsize=(9, 1 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots()
    ratios = [result.speedup or 1 for result in shown]
    names = [f"{result.work} ({result.peer})" for result in shown]
    colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colors)
    axes.bar_label(
        bars, [_format_value(ratio, "×").replace(" ", "") for ratio in ratios], padding=3
    )
    axes.set(xscale="log", xlabel="dpjax's speed over the peer's")
    axes.set_xlim(min(*ratios, 1) / 5, max(ratios) * 3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
