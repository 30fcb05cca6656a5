"""The benchmarks' command line."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from rich.table import Table

from benchmarks import chat, race, standalone, startup, tables, training
from benchmarks.engines import CROSSINGS, ENGINES, OURS, PEERS
from benchmarks.models import GROUPS, MODELS
from benchmarks.workspace import TOLERANCES, Workspace


@click.command()
@click.argument(
    "task",
    type=click.Choice(
        [
            "race",
            "cross",
            "startup",
            "training",
            "chat",
            "standalone",
            "microcontrollers",
            "prepare",
        ]
    ),
    default="race",
)
@click.option("-m", "--model", "models", type=click.Choice(list(MODELS)), multiple=True)
@click.option("-g", "--group", type=click.Choice(list(GROUPS)), default="main", show_default=True)
@click.option("-e", "--engine", "engines", type=click.Choice(list(ENGINES)), multiple=True)
@click.option("-t", "--threads", type=click.IntRange(min=1), multiple=True)
@click.option("-p", "--precision", type=click.Choice(list(TOLERANCES)), default="fp32")
@click.option("--seconds", default=0.6, show_default=True, help="The length of a measurement.")
@click.option("--export", is_flag=True, help="Export Rushlight's files again.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with times in seconds.")
@click.option(
    "--work",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default="build/benchmarks",
    show_default=True,
    help="Where exported files are kept for the next run.",
)
@click.pass_context
def main(
    context: click.Context,
    task: str,
    models: Sequence[str],
    group: str,
    engines: Sequence[str],
    threads: Sequence[int],
    precision: str,
    seconds: float,
    export: bool,
    as_json: bool,
    work: Path,
) -> None:
    """Measure Rushlight against ExecuTorch with XNNPACK, ONNX Runtime and OpenVINO.

    \b
    race     Latency: a group of models, on 1 and 2 threads. The default.
    cross    Rushlight and ExecuTorch, each on its own files and on the other's.
    startup  Export time, and process start to first result: MobileNetV2 on 2 threads.
    training A training step of a small CNN, against eager PyTorch.
    chat     A language model in int4, against llama.cpp. It needs CMake and a C++ compiler.
    standalone  Built libraries: C against Python, and Node against onnxruntime-web.
    microcontrollers  Code, RAM and executed instructions on QEMU's boards.
    prepare  Only export the files that a race needs.

    Repeat -m, -e and -t to choose others. An answer that is not eager PyTorch's fails the run.
    """
    if task == "training":
        return training.main()
    if task == "microcontrollers":
        from benchmarks import microcontrollers  # it imports PyTorch

        return microcontrollers.main()
    workspace = Workspace(work, Path(context.with_resource(TemporaryDirectory())), precision)
    if task == "chat":
        report = chat.run(workspace, threads or [1, 2], export)
        return _finish(asdict(report) if as_json else chat.tables(report), report.wrong_answers())
    if task == "cross":
        engines = [engine for own, others in CROSSINGS.items() for engine in (own, *others)]
    engines = engines or PEERS
    results: Sequence[race.Heat | startup.Startup | standalone.Contest]
    if task == "startup":
        results = reports = [
            startup.run(workspace, model, engines, count)
            for model in models or ["mobilenet_v2"]
            for count in threads or [2]
        ]
        document: dict[str, object] = {"startups": [asdict(report) for report in reports]}
        printed = [table for report in reports for table in startup.tables(report)]
    elif task == "standalone":
        models = models or standalone.MODELS
        workspace.prepare(models, [OURS, "onnxruntime"], export)
        results = contests = [standalone.run(workspace, model, seconds) for model in models]
        document = {"contests": [asdict(contest) for contest in contests]}
        printed = [standalone.table(contests)]
    else:
        models = models or GROUPS[group]
        workspace.prepare(models, engines, export)
        if task == "prepare":
            return
        races = {n: race.run(workspace, models, engines, n, seconds) for n in threads or [1, 2]}
        results = all_heats = [heat for heats in races.values() for heat in heats]
        document = {
            "heats": [asdict(heat) | {"ratios": heat.ratios()} for heat in all_heats],
            "geometric_means": {n: race.mean_ratios(heats) for n, heats in races.items()},
        }
        layout = race.crossing_table if task == "cross" else race.table
        printed = [layout(heats) for heats in races.values()]

    misses = [
        f"{engine} on {result.model} by {error:.1e} (threads: {result.threads})"
        for result in results
        for engine, error in result.errors.items()
        if not workspace.is_right(engine, result.errors)
    ]
    _finish(document if as_json else printed, misses)


def _finish(output: dict[str, object] | list[Table], misses: list[str]) -> None:
    if isinstance(output, dict):
        click.echo(json.dumps(output, indent=2))
    else:
        tables.show(output)
    if misses:
        raise click.ClickException("answers differ from PyTorch's: " + "; ".join(misses))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
