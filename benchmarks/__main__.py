"""The benchmarks' command line."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click

from benchmarks import (
    chart,
    chat,
    exporting,
    generated_code,
    measurements,
    overheads,
    race,
    standalone,
    startup,
    tables,
    training,
)
from benchmarks.engines import CROSSINGS, ENGINES, OURS, PEERS
from benchmarks.models import GROUPS, MODELS
from benchmarks.tables import Findings
from benchmarks.workspace import TOLERANCES, Workspace


class Choices(NamedTuple):
    """What was asked for. A task has its own default for whatever is empty."""

    workspace: Workspace
    models: Sequence[str]
    engines: Sequence[str]
    threads: Sequence[int]
    precisions: Sequence[str]
    seconds: float
    export: bool
    chart: Path | None
    against: str

    def prepared(self, models: Sequence[str], engines: Sequence[str]) -> Sequence[str]:
        """The chosen models or else these, once their files exist."""
        self.workspace.prepare(self.models or models, engines, self.export)
        return self.models or models

    def in_each_precision(self) -> list[Choices]:
        workspaces = (replace(self.workspace, precision=each) for each in self.precisions)
        return [self._replace(workspace=each) for each in workspaces]


def _misses(workspace: Workspace, results: Sequence[Any]) -> list[str]:
    """Our own wrong answers. A peer's is only marked in the table."""
    return [
        f"{engine} on {result.model} by {error:.1e} (threads: {result.threads})"
        for result in results
        for engine, error in result.errors.items()
        if (engine == OURS or engine not in PEERS) and not workspace.is_right(engine, result.errors)
    ]


def _race(choices: Choices, layout: Callable[..., Any] = race.table) -> Findings:
    found, races = Findings({"heats": [], "geometric_means": {}}, [], []), {}
    engines, counts = choices.engines or PEERS, choices.threads or [1, 2]
    for each in choices.in_each_precision():
        workspace, precision = each.workspace, each.workspace.precision
        models = each.prepared(GROUPS["main"], engines)
        races[precision] = {
            n: race.run(workspace, models, engines, n, each.seconds) for n in counts
        }
        for threads, heats in races[precision].items():
            found.document["heats"] += [
                asdict(heat) | {"precision": precision, "ratios": heat.ratios()} for heat in heats
            ]
            means = found.document["geometric_means"].setdefault(precision, {})
            means[threads] = race.mean_ratios(heats)
            found.tables.append(layout(heats, precision))
            found.misses.extend(_misses(workspace, heats))
        first, *others = races[precision].values()
        found.tables.extend(race.speed_up_table(first, heats, precision) for heats in others)
    if choices.chart:
        choices.chart.write_text(chart.draw(races))
    return found


def _cross(choices: Choices) -> Findings:
    engines = [engine for own, others in CROSSINGS.items() for engine in (own, *others)]
    return _race(choices._replace(engines=engines), race.crossing_table)


def _prepare(choices: Choices) -> None:
    engines = choices.engines or PEERS
    for each in choices.in_each_precision():
        workspace, models = each.workspace, each.prepared(GROUPS["main"], engines)
        jobs = {model: [workspace.file(model, OURS)] for model in models if OURS in engines}
        workspace.call_each(OURS, measurements.compile_file, jobs)


def _startup(choices: Choices) -> Findings:
    engines = choices.engines or PEERS
    reports = [
        startup.run(choices.workspace, model, engines, count)
        for model in choices.prepared(GROUPS["main"], engines)
        for count in choices.threads or [2]
    ]
    document = {"startups": [asdict(report) for report in reports]}
    return Findings(document, startup.tables(reports), _misses(choices.workspace, reports))


def _export(choices: Choices) -> Findings:
    models, engines = choices.models or ["mobilenet_v2"], choices.engines or [OURS, "executorch"]
    return exporting.against_peers(choices.workspace, models, engines)


def _calls(choices: Choices) -> Findings:
    models = choices.prepared([*GROUPS["small"], "autoencoder", "keyword_spotter"], [OURS])
    return overheads.calls(choices.workspace, models, choices.seconds)


def _crowding(choices: Choices) -> Findings:
    models = choices.prepared(["keyword_spotter", "mobilenet_v2", "minilm"], [OURS])
    return overheads.crowding(choices.workspace, models, 2 * choices.seconds)


def _clones(choices: Choices) -> Findings:
    models = choices.prepared(["keyword_spotter", "mobilenet_v2", "minilm"], [OURS])
    return overheads.clones(choices.workspace, models, choices.seconds)


def _chat(choices: Choices) -> Findings:
    with TemporaryDirectory() as cache:  # It measures a cold start too.
        workspace = replace(choices.workspace, cache=Path(cache))
        report = chat.run(workspace, choices.threads or [1, 2], choices.export)
    return Findings(asdict(report), chat.tables(report), report.wrong_answers())


def _standalone(choices: Choices) -> Findings:
    models = choices.prepared(standalone.MODELS, [OURS, "onnxruntime"])
    contests = [standalone.run(choices.workspace, model, choices.seconds) for model in models]
    document = {"contests": [asdict(contest) for contest in contests]}
    return Findings(document, [standalone.table(contests)], _misses(choices.workspace, contests))


def _code(choices: Choices) -> Findings:
    files = [
        each.workspace.file(model, OURS)
        for each in choices.in_each_precision()
        for model in each.prepared(GROUPS["main"], [OURS])
    ]
    return generated_code.compare(choices.workspace, files, choices.against)


def _microcontrollers(choices: Choices) -> None:
    from benchmarks import microcontrollers

    microcontrollers.main()


TASKS: dict[str, Callable[[Choices], Findings | None]] = {
    "race": _race,
    "cross": _cross,
    "prepare": _prepare,
    "startup": _startup,
    "export": _export,
    "depth": lambda choices: exporting.by_depth(choices.workspace),
    "calls": _calls,
    "crowding": _crowding,
    "clones": _clones,
    "training": lambda choices: training.main(),
    "chat": _chat,
    "code": _code,
    "standalone": _standalone,
    "microcontrollers": _microcontrollers,
}


@click.command()
@click.argument("task", type=click.Choice(list(TASKS)), default="race", metavar="[TASK]")
@click.option("-m", "--model", "models", type=click.Choice(list(MODELS)), multiple=True)
@click.option("-g", "--group", "groups", type=click.Choice(list(GROUPS)), multiple=True)
@click.option("-e", "--engine", "engines", type=click.Choice(list(ENGINES)), multiple=True)
@click.option("-t", "--threads", type=click.IntRange(min=1), multiple=True)
@click.option(
    "-p",
    "--precision",
    "precisions",
    type=click.Choice(list(TOLERANCES)),
    multiple=True,
    default=["fp32"],
)
@click.option("--seconds", default=0.3, show_default=True, help="The length of a measurement.")
@click.option("--export", is_flag=True, help="Export Rushlight's files again.")
@click.option(
    "--chart", type=click.Path(dir_okay=False, path_type=Path), help="Draw a race, as SVG."
)
@click.option("--against", default="HEAD", show_default=True, help="The revision for `code`.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with times in seconds.")
@click.option(
    "--work",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default="build/benchmarks",
    show_default=True,
    help="Where exported files and compiled code are kept for the next run.",
)
def main(
    task: str, models: Sequence[str], groups: Sequence[str], as_json: bool, work: Path, **rest: Any
) -> None:
    """Measure Rushlight against ExecuTorch with XNNPACK, ONNX Runtime and OpenVINO.

    \b
    race              Latency: the main group of models, on 1 and 2 threads. The default.
    cross             Rushlight and ExecuTorch, each on its own files and on the other's.
    prepare           Only export and compile the files that a race needs.
    startup           Process start to first result, and peak memory, on 2 threads.
    export            The time to export MobileNetV2.
    depth             Time and memory to export, compile and load, at ten times the depth.
    calls             The cost of a call, and of a second thread on small models.
    crowding          Throughput with too many threads, and with two processes.
    clones            Throughput and memory of two clones of a model, on two threads.
    training          A training step of a small CNN, against eager PyTorch.
    chat              A language model in int4, against llama.cpp. It needs CMake and C++.
    code              Generated code and compile time on five targets, against a revision.
    standalone        Built libraries: C against Python, and Node against onnxruntime-web.
    microcontrollers  Code, RAM and executed instructions on QEMU's boards.

    Repeat -m, -g, -e and -t to choose others, and -p to race in both precisions. An answer of ours
    that is not eager PyTorch's fails the run.
    """
    if len(rest["precisions"]) > 1 and task not in ("race", "cross", "prepare", "code"):
        raise click.UsageError(f"{task} takes one precision")
    workspace = Workspace(work, work / "cache", rest["precisions"][0])
    models = [*models, *(model for group in groups for model in GROUPS[group])]
    if found := TASKS[task](Choices(workspace, models, **rest)):
        if as_json:
            click.echo(json.dumps(found.document, indent=2))
        else:
            tables.show(found.tables)
        if found.misses:
            raise click.ClickException("answers differ from PyTorch's: " + "; ".join(found.misses))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
