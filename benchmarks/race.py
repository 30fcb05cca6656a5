"""Latency of every model on every engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

from rich.table import Table

from benchmarks import measurements
from benchmarks.engines import CROSSINGS, OURS
from benchmarks.tables import figures_table
from benchmarks.workspace import Workspace, note

ROUNDS = 2
BEST = "best peer"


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
    # The engines whose answers are too far from PyTorch's. Their times still count.
    wrong: list[str] = field(default_factory=list)

    def ratios(self) -> dict[str, float]:
        """Each peer's time, the best of them, and the hardware limit, as multiples of ours."""
        if self.limit_seconds is None:
            return {}
        others = {engine: time for engine, time in self.seconds.items() if engine != OURS}
        if others:
            others[BEST] = min(others.values())
        if self.limit_seconds:  # A model may have no weights and no products.
            others["limit"] = self.limit_seconds
        return {name: time / self.seconds[OURS] for name, time in others.items()}


def run(
    workspace: Workspace,
    models: Sequence[str],
    engines: Sequence[str],
    threads: int,
    seconds: float,
) -> list[Heat]:
    heats = {model: Heat(model, threads) for model in models}
    # Taking turns spreads a noisy spell over all the engines.
    for engine in list(engines) * ROUNDS:
        note(f"Racing {engine} in {workspace.precision}, threads: {threads}")
        jobs = {
            model: [engine, path, threads, workspace.example(model), seconds]
            for model in models
            if Path(path := workspace.file(model, engine)).exists()
        }
        results = workspace.call_each(engine, measurements.latency, jobs)
        for model, heat in heats.items():
            if result := results.get(model):
                heat.seconds[engine] = min(result["seconds"], heat.seconds.get(engine, math.inf))
                heat.errors[engine] = max(result["error"], heat.errors.get(engine, 0.0))
            else:
                heat.failures[engine] = "cannot run" if model in jobs else "cannot export"
    for heat in heats.values():
        heat.wrong = [each for each in heat.errors if not workspace.is_right(each, heat.errors)]
    if OURS in engines:
        paths = {model: workspace.file(model, OURS) for model in models}
        limits = workspace.call(measurements.hardware_limits, paths, threads, workspace.precision)
        for model, heat in heats.items():
            heat.limit_seconds = limits[model]
    return list(heats.values())


def mean_ratios(heats: Sequence[Heat]) -> dict[str, float]:
    ratios = [heat.ratios() for heat in heats]
    names = dict.fromkeys(name for row in ratios for name in row)
    return {name: geometric_mean(row[name] for row in ratios if name in row) for name in names}


def crossing_table(heats: Sequence[Heat], precision: str) -> Table:
    """Each runtime's time on the other's files, as a multiple of that on its own."""
    pairs = [(own, engine) for own, others in CROSSINGS.items() for engine in (own, *others)]
    result = figures_table(
        f"Milliseconds (times the runtime's own), {precision}, threads: {heats[0].threads}",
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


def table(heats: Sequence[Heat], precision: str) -> Table:
    engines, means = list(heats[0].seconds | heats[0].failures), mean_ratios(heats)
    result = figures_table(
        f"Milliseconds (times Rushlight's), {precision}, threads: {heats[0].threads}",
        ["model", *engines, BEST, "share of limit", "our error", "peers' errors"],
    )
    for heat in heats:
        ratios = heat.ratios()
        times = [
            heat.failures.get(engine)
            or f"{heat.seconds[engine] * 1e3:.4g}"
            + (f" ({ratios[engine]:.2f}x)" if engine in ratios else "")
            + ", wrong answer" * (engine in heat.wrong)
            for engine in engines
        ]
        peers = sorted(error for engine, error in heat.errors.items() if engine != OURS)
        errors = (
            f"{heat.errors[OURS]:.1e}" if OURS in heat.errors else "",
            f"{peers[0]:.1e} to {peers[-1]:.1e}" if peers else "",
        )
        result.add_row(heat.model, *times, *_summary(ratios), *errors)
    if means:
        cells = [f"{means[engine]:.2f}x" if engine in means else "" for engine in engines]
        result.add_row("geometric mean", *cells, *_summary(means))
    return result


def _summary(ratios: dict[str, float]) -> tuple[str, str]:
    best, limit = ratios.get(BEST), ratios.get("limit")
    return f"{best:.2f}x" if best else "", f"{limit:.0%}" if limit else ""


def speed_up_table(one: Sequence[Heat], more: Sequence[Heat], precision: str) -> Table:
    engines = list(one[0].seconds | one[0].failures)
    result = figures_table(
        f"Speed-up on {more[0].threads} threads over {one[0].threads}, {precision}",
        ["model", *engines],
    )
    for few, many in zip(one, more, strict=True):
        timed = few.seconds.keys() & many.seconds.keys()
        cells = (f"{few.seconds[e] / many.seconds[e]:.2f}x" if e in timed else "" for e in engines)
        result.add_row(few.model, *cells)
    return result
