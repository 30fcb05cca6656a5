"""Tables in Markdown's shape, ready to paste into the docs."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table


class Findings(NamedTuple):
    document: dict[str, Any]
    tables: list[Table]
    misses: list[str]
    """The answers that were not PyTorch's."""


def figures_table(title: str, headers: Sequence[str]) -> Table:
    figures = [Column(header, justify="right") for header in headers[1:]]
    return Table(headers[0], *figures, title=title, box=box.MARKDOWN)


def show(tables: Iterable[Table]) -> None:
    # Wide enough that no figure is cut short to fit a terminal.
    Console(width=200).print(*tables)
