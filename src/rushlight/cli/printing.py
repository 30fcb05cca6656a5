"""Text for the terminal, in which nothing from a model or a file's name can act as a command."""

import json
from collections.abc import Iterable, Sequence

import click

from rushlight.errors import plain


def say(line: str) -> None:
    click.echo(plain(line))


def say_json(document: object) -> None:
    """Print strict JSON, in which NaN and the infinities become null."""
    click.echo(json.dumps(json.loads(json.dumps(document), parse_constant=lambda name: None)))


def say_table(title: str, rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(plain(cell), overflow="fold") for cell in row))
    if table.row_count:
        console = Console()
        console.print(Text(plain(title), style="bold"))
        console.print(Padding(table, (0, 0, 0, 2), expand=False))


def size_text(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def time_text(seconds: float) -> str:
    return f"{seconds * 1e3:.{4 if seconds < 1e-4 else 3}f} ms"
