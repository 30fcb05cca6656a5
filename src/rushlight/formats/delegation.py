"""The delegation report: what a method runs on an NPU, and why the rest stays on the CPU."""

from collections import Counter
from dataclasses import dataclass

_PLACES_SHOWN = 4


@dataclass
class Partition:
    target: str
    operators: dict[str, int]
    multiply_adds: int
    estimates: dict[str, int]
    """The vendor's figures, each under a name that ends in its unit."""
    note: str = ""


@dataclass
class Fallback:
    operator: str
    module: str
    reason: str
    multiply_adds: int


@dataclass
class Delegation:
    partitions: list[Partition]
    fallbacks: list[Fallback]

    @property
    def share(self) -> float | None:
        """The NPU's part of the multiply-adds, if there are any."""
        taken = sum(each.multiply_adds for each in self.partitions)
        total = taken + sum(each.multiply_adds for each in self.fallbacks)
        return taken / total if total else None

    def lines(self) -> list[str]:
        taken = sum(sum(each.operators.values()) for each in self.partitions)
        count, share = len(self.partitions), self.share
        lines = [
            f"NPU: {taken} of {taken + len(self.fallbacks)} operators, "
            f"in {count} partition{'s' * (count != 1)}"
            # Rounded down, so that 100% means all.
            + ("" if share is None else f", with {share * 1000 // 1 / 10:g}% of the multiply-adds")
        ]
        for number, each in enumerate(self.partitions, 1):
            listed = (f"{n} {name}" for name, n in Counter(each.operators).most_common())
            lines.append(f"  partition {number} on {each.target}: {', '.join(listed)}")
            if each.estimates:
                figures = (f"{n:,} {name}" for name, n in each.estimates.items())
                lines.append(f"    estimated: {', '.join(figures)}")
        return lines + self.concerns()

    def concerns(self) -> list[str]:
        """The lines that a user should read before flashing."""
        places: dict[tuple[str, str], list[str]] = {}
        for each in self.fallbacks:
            places.setdefault((each.operator, each.reason), []).append(each.module or "forward")
        lines = []
        for (operator, reason), modules in places.items():
            named = list(dict.fromkeys(modules))
            rest = len(named) - _PLACES_SHOWN
            where = ", ".join(named[:_PLACES_SHOWN]) + f" and {rest} more" * (rest > 0)
            lines.append(f"CPU: {len(modules)} {operator} in {where}: {reason}")
        return lines + list({each.note: None for each in self.partitions if each.note})

    def __str__(self) -> str:
        return "\n".join(self.lines())


def delegation_lines(reports: dict[str, Delegation]) -> list[str]:
    """The reports of a program's methods, under their names if there are several."""
    return [
        line
        for name, report in reports.items()
        for line in [f"{name}:"] * (len(reports) > 1) + report.lines()
    ]
