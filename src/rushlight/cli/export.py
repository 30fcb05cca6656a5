"""`rushlight export`."""

import io
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

import rushlight
from rushlight.cli.files import check_destination
from rushlight.cli.printing import plain, say, size_text
from rushlight.errors import ExportError


def export(
    source: str, output: Path, backend: str | None, external_weights: bool, verbose: bool
) -> None:
    check_destination(output, ".pte", [])
    start = time.perf_counter()
    with _progress() as stage, _tracebacks() if verbose else _quiet_libraries():
        stage(f"Loading {source}")
        try:
            from rushlight.sources import load_source

            loaded = load_source(source)
        except ModuleNotFoundError as error:
            raise ExportError(
                f'exporting needs {error.name}: in Rushlight\'s clone, run pip install ".[export]"'
            ) from error
        program = rushlight.export(**vars(loaded), backend=backend, progress=stage)
        stage(f"Writing {output}")
        program.save(output, external_weights=external_weights)
    seconds = time.perf_counter() - start
    say(f"Wrote {output} ({size_text(output.stat().st_size)}) in {seconds:.1f} s")


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A function to call as each stage starts. A terminal gets a clock for each; a log, a line."""
    console = Console()
    if not console.is_interactive:
        yield say
        return
    name = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(finished_text="✓"), name, TimeElapsedColumn()
    with Progress(*columns, console=console, redirect_stderr=False) as progress:

        def finish() -> None:
            for task in progress.task_ids:
                progress.update(task, completed=1)

        def stage(description: str) -> None:
            finish()
            progress.add_task(plain(description), total=1)

        yield stage
        finish()


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """torch and transformers log pages that would bury our own message."""
    logging.disable()
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _tracebacks() -> Iterator[None]:
    try:
        yield
    except rushlight.Error:
        traceback.print_exc()
        raise
