"""What a user waits for once: the export, and a new process's first result."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from rich.table import Table

from benchmarks import measurements
from benchmarks.engines import OURS
from benchmarks.tables import figures_table
from benchmarks.workspace import Workspace, note, sparing_peers

ROUNDS = 5
ENOUGH_SECONDS = 1.5
"""An engine that has taken this long in all sits out the remaining rounds."""
COLD = f"{OURS}, cold cache"


@dataclass
class Startup:
    """Each field is by engine."""

    model: str
    threads: int
    seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)


def run(workspace: Workspace, model: str, engines: Sequence[str], threads: int) -> Startup:
    note(f"Starting each engine on {model}")
    starts = {COLD: OURS} if OURS in engines else {}  # It fills the cache that the rest read.
    starts |= {e: e for e in engines if Path(workspace.file(model, e)).exists()}
    results: dict[str, list[dict[str, float]]] = {name: [] for name in starts}
    with TemporaryDirectory() as cache:
        fresh = replace(workspace, cache=Path(cache))
        for name in list(starts) + [name for name in starts if name != COLD] * (ROUNDS - 1):
            engine = starts[name]
            if sum(each["seconds"] for each in results[name]) < ENOUGH_SECONDS:
                arguments = engine, fresh.file(model, engine), threads, fresh.example(model)
                with sparing_peers(engine):
                    start = time.time()
                    result = fresh.call(measurements.first_result, *arguments)
                    results[name].append(result | {"seconds": result["clock"] - start})
    seconds, peaks, errors = (
        {name: median(each[key] for each in taken) for name, taken in results.items() if taken}
        for key in ("seconds", "peak_bytes", "error")
    )
    return Startup(model, threads, seconds, peaks, errors)


def tables(reports: Sequence[Startup]) -> list[Table]:
    names = list(dict.fromkeys(name for report in reports for name in report.seconds))
    headers = ["model", "threads", *names]
    times = figures_table("Process start to first result, seconds", headers)
    peaks = figures_table("Peak resident memory over three calls, MB", headers)
    for each in reports:
        row, taken = (each.model, str(each.threads)), each.seconds
        times.add_row(*row, *(f"{taken[n]:.3f}" if n in taken else "" for n in names))
        peaks.add_row(
            *row, *(f"{each.peak_bytes[n] / 1e6:.0f}" if n in taken else "" for n in names)
        )
    return [times, peaks]
