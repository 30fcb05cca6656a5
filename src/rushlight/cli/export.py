"""`rushlight export`."""

import functools
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

import rushlight
from rushlight.backends import tflite
from rushlight.cli.files import check_destination
from rushlight.cli.printing import plain, say, size_text
from rushlight.cli.sources import loaded_source, torch_messages
from rushlight.errors import FileError
from rushlight.formats.delegation import delegation_lines

_SECONDS_BETWEEN_LINES = 5


def export(
    source: str,
    output: Path,
    quantize: str | None,
    calibration: Path | None,
    keep_float: Sequence[str],
    backend: str | None,
    allow_fallback: bool,
    host_graph: bool,
    external_weights: bool,
    verbose: bool,
) -> None:
    _check_quantization(quantize, calibration, keep_float)
    to_tflite = output.suffix.lower() == ".tflite"
    if to_tflite and (backend or external_weights or not (allow_fallback and host_graph)):
        problem = "A .tflite file takes only the options for quantizing."
        raise click.UsageError(problem, click.get_current_context())
    check_destination(output, ".tflite" if to_tflite else ".pte", [])
    start = time.perf_counter()
    with _progress() as stage, torch_messages(verbose):
        stage(f"Loading {source}")
        loaded = loaded_source(source)
        stage("Tracing")
        methods = loaded.methods()
        options: dict[str, Any] = {
            "quantize": quantize,
            "calibration": calibration and _samples(methods, calibration, loaded.properties),
            "keep_float": keep_float,
            "progress": stage,
        }
        if to_tflite:
            program = tflite.export(methods, **options)
            save, reports = program.save, program.lines()
        else:
            options |= {"allow_fallback": allow_fallback, "host_graph": host_graph}
            program = rushlight.export(
                methods, backend=backend, properties=loaded.properties, **options
            )
            save = functools.partial(program.save, external_weights=external_weights)
            reports = delegation_lines(program.delegation)
        stage(f"Writing {output}")
        save(output)
    for line in [*(program.quantization.lines() if program.quantization else ()), *reports]:
        say(line)
    seconds = time.perf_counter() - start
    say(f"Wrote {output} ({size_text(output.stat().st_size)}) in {seconds:.1f} s")


def _check_quantization(
    quantize: str | None, calibration: Path | None, kept: Collection[str]
) -> None:
    if not quantize and (calibration or kept):
        problem = "--calibration and --keep-float need --quantize."
    elif quantize == "int8" and not calibration:
        problem = "--quantize int8 needs --calibration, a folder of pictures or a .npz file."
    elif quantize != "int8" and calibration:
        problem = f"--quantize {quantize} takes no --calibration: it finds its ranges as it runs."
    elif calibration and not os.path.exists(calibration):
        raise FileError(f"cannot read {calibration}: there is no such file or folder")
    else:
        return
    raise click.UsageError(problem, click.get_current_context())


def _samples(methods: dict[str, Any], path: Path, properties: dict[str, Any]) -> dict[str, Any]:
    """With several methods, the path is a folder that has NAME.npz or a folder NAME for each."""
    from rushlight.cli.samples import Samples

    def place(name: str) -> Path:
        own = path / name if os.path.isdir(path / name) else path / f"{name}.npz"
        return own if len(methods) > 1 else path

    return {name: Samples(method, [place(name)], properties) for name, method in methods.items()}


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A function to call as each stage starts. A terminal gets a clock for each; a log, a line.

    What follows ": " in a stage's name is a count, which moves on within the one stage.
    """
    console = Console()
    label = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(finished_text="✓"), label, TimeElapsedColumn()
    progress = Progress(*columns, console=console, redirect_stderr=False)
    current, next_line = "", 0.0

    def finish() -> None:
        for task in progress.task_ids:
            progress.update(task, completed=1)

    def stage(description: str) -> None:
        nonlocal current, next_line
        if current != (current := description.partition(": ")[0]):
            finish()
            progress.add_task("", total=1)
            next_line = 0
        progress.update(progress.task_ids[-1], description=plain(description))
        if not console.is_interactive and time.monotonic() >= next_line:
            say(description)
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    with progress if console.is_interactive else nullcontext():
        yield stage
        finish()
