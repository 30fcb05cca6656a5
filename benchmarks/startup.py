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
from benchmarks.workspace import Workspace, note

ROUNDS = 3
BASELINE = "executorch"


@dataclass
class Startup:
    model: str
    threads: int
    export_seconds: dict[str, dict[str, float]] = field(default_factory=dict)
    first_result_seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)


def run(workspace: Workspace, model: str, engines: Sequence[str], threads: int) -> Startup:
    report = Startup(model, threads)
    workspace.folder.mkdir(parents=True, exist_ok=True)
    for engine in engines:
        if engine in (OURS, BASELINE):
            report.export_seconds[engine] = workspace.export(model, engine)
    workspace.prepare([model], engines, export_ours=False)

    starts = {
        name: engine
        for engine in engines
        for name in ([f"{OURS}, cold cache", f"{OURS}, warm cache"] if engine == OURS else [engine])
    }
    times: dict[str, list[float]] = {name: [] for name in starts}
    for _ in range(ROUNDS):
        note("Starting each engine")
        # Our first start in a round fills the cache that our second reads.
        with TemporaryDirectory() as cache:
            fresh = replace(workspace, cache=Path(cache))
            for name, engine in starts.items():
                arguments = engine, fresh.file(model, engine), threads, fresh.example(model)
                start = time.time()
                result = fresh.call(measurements.first_result, *arguments)
                times[name].append(result["clock"] - start)
                report.errors[name] = max(result["error"], report.errors.get(name, 0.0))
    report.first_result_seconds = {name: median(values) for name, values in times.items()}
    return report


def tables(report: Startup) -> list[Table]:
    exports = {engine: times["export"] for engine, times in report.export_seconds.items()}
    imports = {engine: times["import"] for engine, times in report.export_seconds.items()}
    return [
        _table(f"Exporting {report.model}", exports),
        _table("Importing the exporter, after torch", imports),
        _table(f"Start to first result, threads: {report.threads}", report.first_result_seconds),
    ]


def _table(title: str, seconds: dict[str, float]) -> Table:
    table = figures_table(title, ["engine", "seconds", "share of ExecuTorch's"])
    for name, value in seconds.items():
        share = f"{value / seconds[BASELINE]:.3f}" if BASELINE in seconds else ""
        table.add_row(name, f"{value:.3f}", share)
    return table
