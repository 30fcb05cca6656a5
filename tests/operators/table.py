"""Writes the tables at the end of docs/operators.md from the code."""

from collections import defaultdict
from pathlib import Path

from rushlight.compiler.graph.operators import registry
from rushlight.exir.decompositions import DECOMPOSITIONS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARK = "<!-- The rest is written by tests/operators/table.py. -->\n"


def rows(heading, names):
    """A row for each namespace and initial letter, with each operator's overloads together."""
    groups = defaultdict(lambda: defaultdict(list))
    for name in sorted(names, key=lambda name: (name.replace("::_", "::"), name)):
        namespace, _, rest = name.partition("::")
        operator, _, overload = rest.partition(".")
        initial = f" {operator.lstrip('_')[0]}" if namespace == "aten" else ""
        groups[f"`{namespace}`{initial}"][operator].append(overload or "default")
    yield from (f"\n## {heading}\n", "| | Operators (overloads) |", "|-|-|")
    for group in sorted(groups):
        listed = (f"`{name}` ({', '.join(each)})" for name, each in groups[group].items())
        yield f"| {group} | {', '.join(listed)} |"


def updated_page():
    lines = (
        *rows("Operators that a file may hold", registry.OPERATORS),
        *rows(
            "Operators that export rewrites, beyond PyTorch's table",
            (o.name() for o in DECOMPOSITIONS),
        ),
    )
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(updated_page())
