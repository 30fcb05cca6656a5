"""Latency of every model on every engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

from rich.table import Table

from benchmarks import measurements
from benchmarks.engines import CROSSINGS, OURS
from benchmarks.tables import figures_table
from benchmarks.workspace import Workspace, note, sparing_peers

ROUNDS = 2


@dataclass
class Heat:
    """One model on one thread count. `seconds` and `errors` are by engine."""

    model: str
    threads: int
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    limit_seconds: float | None = None
    # The peers that gave no time, and at which step.
    failures: dict[str, str] = field(default_factory=dict)

    def ratios(self) -> dict[str, float]:
        """Each peer's time, and the hardware limit, as a multiple of our time."""
        if self.limit_seconds is None:
            return {}
        others = {engine: time for engine, time in self.seconds.items() if engine != OURS}
        others["limit"] = self.limit_seconds
        return {name: time / self.seconds[OURS] for name, time in others.items()}


def run(
    workspace: Workspace,
    models: Sequence[str],
    engines: Sequence[str],
    threads: int,
    seconds: float,
) -> list[Heat]:
    heats = [Heat(model, threads) for model in models]
    for heat in heats:
        note(f"Racing {heat.model}, threads: {threads}")
        example = workspace.example(heat.model)
        # Taking turns spreads a noisy spell over all the engines.
        for engine in list(engines) * ROUNDS:
            path = workspace.file(heat.model, engine)
            result = None
            if exported := Path(path).exists():
                with sparing_peers(engine):
                    result = workspace.call(
                        measurements.latency, engine, path, threads, example, seconds
                    )
            if result is None:
                heat.failures[engine] = "cannot run" if exported else "cannot export"
                continue
            heat.seconds[engine] = min(result["seconds"], heat.seconds.get(engine, float("inf")))
            heat.errors[engine] = max(result["error"], heat.errors.get(engine, 0.0))
    if OURS in engines:
        paths = {model: workspace.file(model, OURS) for model in models}
        limits = workspace.call(measurements.hardware_limits, paths, threads)
        for heat in heats:
            heat.limit_seconds = limits[heat.model]
    return heats


def mean_ratios(heats: Sequence[Heat]) -> dict[str, float]:
    ratios = [heat.ratios() for heat in heats]
    names = dict.fromkeys(name for row in ratios for name in row)
    return {name: geometric_mean(row[name] for row in ratios if name in row) for name in names}


def crossing_table(heats: Sequence[Heat]) -> Table:
    """Each runtime's time on the other's files, as a multiple of that on its own."""
    pairs = [(own, engine) for own, others in CROSSINGS.items() for engine in (own, *others)]
    result = figures_table(
        f"Milliseconds (and as a multiple of that runtime's own), threads: {heats[0].threads}",
        ["model", *(engine for _, engine in pairs), "worst error"],
    )
    for heat in heats:
        times = [
            heat.failures.get(engine)
            or heat.failures.get(own)
            or f"{heat.seconds[engine] * 1e3:.4g}"
            + (f" ({heat.seconds[engine] / heat.seconds[own]:.2f}x)" if engine != own else "")
            for own, engine in pairs
        ]
        result.add_row(heat.model, *times, f"{max(heat.errors.values()):.1e}")
    return result


def table(heats: Sequence[Heat]) -> Table:
    engines, means = list(heats[0].seconds | heats[0].failures), mean_ratios(heats)
    result = figures_table(
        f"Milliseconds (and as a multiple of Rushlight's), threads: {heats[0].threads}",
        ["model", *engines, "share of float32 limit", "worst error"],
    )
    for heat in heats:
        ratios = heat.ratios()
        times = [
            heat.failures.get(engine)
            or f"{heat.seconds[engine] * 1e3:.4g}"
            + (f" ({ratios[engine]:.2f}x)" if engine in ratios else "")
            for engine in engines
        ]
        share = f"{ratios['limit']:.0%}" if ratios else ""
        result.add_row(heat.model, *times, share, f"{max(heat.errors.values(), default=0):.1e}")
    if means:
        cells = [f"{means[engine]:.2f}x" if engine in means else "" for engine in engines]
        result.add_row("geometric mean", *cells, f"{means['limit']:.0%}")
    return result
