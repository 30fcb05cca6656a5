"""The time and memory that exporting and compiling take, and how they grow with depth."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import rushlight
from benchmarks import exporters, measurements
from benchmarks.engines import OURS
from benchmarks.models import build
from benchmarks.synthetic_models import DEEPER
from benchmarks.tables import Findings, figures_table
from benchmarks.workspace import Workspace, note

_WARM_UP = "mlp_1x64x3"
"""It goes first in each process, so that imports are not counted as the model's."""


def against_peers(workspace: Workspace, models: Sequence[str], engines: Sequence[str]) -> Findings:
    table = figures_table("Seconds", ["model", "engine", "importing after torch", "exporting"])
    rows = []
    with TemporaryDirectory() as folder:
        fresh = replace(workspace, folder=Path(folder))
        for model in models:
            for engine in engines:
                seconds = fresh.export([model], engine).get(model)
                if seconds:
                    rows.append({"model": model, "engine": engine, **seconds})
                    table.add_row(model, engine, *(f"{each:.1f}" for each in seconds.values()))
    return Findings({"exports": rows}, [table], [])


def by_depth(workspace: Workspace) -> Findings:
    figures, misses = {}, []
    with TemporaryDirectory() as folder:
        fresh = replace(workspace, folder=Path(folder), cache=Path(folder, "cache"))
        small = fresh.file(_WARM_UP, OURS)
        for model in (model for pair in DEEPER.items() for model in pair):
            note(f"Exporting and compiling {model}")
            files = fresh.file(model, OURS), fresh.example(model)
            export = fresh.call(measure_export, model, *files, small)
            shutil.rmtree(fresh.cache, ignore_errors=True)
            cold, warm = (fresh.call(measurements.loading, *files, small) for _ in range(2))
            figures[model] = {
                "export seconds": export["seconds"],
                "export MB": export["added_bytes"] / 1e6,
                "compile seconds": cold["seconds"],
                "compile MB": cold["added_bytes"] / 1e6,
                "warm load seconds": warm["seconds"],
                "running MB": warm["added_bytes"] / 1e6,
            }
            if not fresh.is_right(OURS, {OURS: max(cold["error"], warm["error"])}):
                misses.append(f"{OURS} on {model}")
    title = "Processor time, and memory beyond what the imports take"
    table = figures_table(title, ["model", *next(iter(figures.values()))])
    for shallow, deep in DEEPER.items():
        for model in (shallow, deep):
            table.add_row(model, *(f"{figure:.3g}" for figure in figures[model].values()))
        pairs = zip(figures[shallow].values(), figures[deep].values(), strict=True)
        table.add_row("growth", *(f"{after / before:.1f}x" for before, after in pairs))
    return Findings({"depths": figures}, [table], misses)


def measure_export(model: str, path: str, example: str, warm_up: str) -> dict[str, float]:
    rushlight.export(*build(_WARM_UP)).save(warm_up)
    before = measurements.peak_bytes()
    module, inputs = build(model)
    start = time.process_time()
    rushlight.export(module, inputs, verify=False).save(path)  # Compiling has its own column.
    seconds, added = time.process_time() - start, measurements.peak_bytes() - before
    exporters.write_examples({model: example})
    return {"seconds": seconds, "added_bytes": added}
