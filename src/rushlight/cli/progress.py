"""Showing that long work goes on, and stopping it."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TextIO

import click

from rushlight.errors import plain

_SECONDS_BETWEEN_LINES = 5
_SECONDS_BETWEEN_TICKS = 1.0
_ERASE_LINE = "\r\x1b[K"


@contextmanager
def waiting(activity: str) -> Iterator[None]:
    """Once a second has passed, a terminal gets a clock, which is erased afterwards."""
    finished, start, terminal = threading.Event(), time.monotonic(), sys.stderr

    def tick() -> None:
        line = ""
        while not finished.wait(_SECONDS_BETWEEN_TICKS):
            line = f"{activity}: {time.monotonic() - start:.0f} s "
            click.echo(_ERASE_LINE + line, terminal, nl=False)
        click.echo(_ERASE_LINE * bool(line), terminal, nl=False)

    clock = threading.Thread(target=tick, name="rushlight-clock", daemon=True)
    if is_shown := terminal.isatty():
        clock.start()
    try:
        yield
    finally:
        finished.set()
        if is_shown:
            clock.join()


@contextmanager
def abandonable() -> Iterator[None]:
    """Let Ctrl-C end the process at once, where there is nothing to clean up.

    Python would only notice it after LLVM or a model had returned.
    """
    is_ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def loading() -> Iterator[None]:
    with abandonable(), waiting("Loading the model, which is compiled the first time"):
        yield


@contextmanager
def stages(output: TextIO) -> Iterator[Callable[[str], None]]:
    """A function to call as each stage starts. A terminal gets a clock for each; a log, a line.

    What follows ": " in a stage's name is a count, which moves on within the one stage.
    """
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(file=output)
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
            click.echo(plain(description), output)
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    with progress if console.is_interactive else nullcontext():
        yield stage
        finish()
