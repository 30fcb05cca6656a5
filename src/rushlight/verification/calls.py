"""The calls that a method is checked on."""

from collections.abc import Iterator, Sequence

from torch.export import ExportedProgram

from rushlight.exir.covering.witnesses import CHEAP, Concrete
from rushlight.exir.examples import Axis, AxisSizes, Example
from rushlight.exir.ranges.coverage import Coverage, coverage_of
from rushlight.exir.ranges.declaration import LARGEST
from rushlight.exir.ranges.formulas import InputSizes
from rushlight.exir.ranges.points import evaluate_at

_LARGE_NUMBER = 1 << 20


def sizes_of(example: Example, coverage: Coverage) -> dict[Axis, int]:
    return {axis: axis.size_in(example.leaves) for axis in coverage.declaration.extents}


def trace_for(traces: Sequence[ExportedProgram], sizes: AxisSizes) -> int | None:
    """Which of a method's traces runs at those sizes. None if the call is refused."""
    return next((n for n, trace in enumerate(traces) if coverage_of(trace).admits(sizes)), None)


def edge_sizes(
    example: Example, traces: Sequence[ExportedProgram], covered: Sequence[ExportedProgram]
) -> Iterator[AxisSizes]:
    """Each symbol at the edges of its range, all of them at once, and one size for each trace.

    `covered` are the same traces with their coverage, which a user's own program gets late.
    """
    coverages = list(map(coverage_of, covered))
    declaration, usual = coverages[0].declaration, sizes_of(example, coverages[0])
    if not declaration.extents:
        return
    ranges = declaration.free_ranges()
    centre = {symbol: declaration.value_of(symbol, usual) for symbol in ranges}
    least = {s: max(limits.minimum, -_LARGE_NUMBER) for s, limits in ranges.items()}
    # An integer input often has no maximum.
    greatest = {s: _LARGE_NUMBER if r.maximum == LARGEST else r.maximum for s, r in ranges.items()}
    choices = [
        centre | {symbol: value}
        for symbol, middle in centre.items()
        for value in (middle - 1, middle + 1, 1, 0, least[symbol], greatest[symbol])
        if least[symbol] <= value <= greatest[symbol]
    ]
    choices += [least, {s: min(max(least[s], 1), greatest[s]) for s in ranges}, greatest]

    def sizes_at(values: dict[str, int]) -> dict[Axis, int]:
        extents = declaration.extents.items()
        sizes = {a: e.scale * values[e.symbol] + e.offset for a, e in extents if e.symbol in values}
        for symbol, formula in declaration.formulas.items():
            sizes[declaration.axes_of(symbol)[0]] = evaluate_at(formula, sizes)
        return sizes

    found = [*map(sizes_at, choices), *(coverage.example for coverage in coverages[1:])]

    def cost(number: int, sizes: AxisSizes) -> int:
        traced = InputSizes.of_program(traces[number], declaration.extents)
        return Concrete(traced, sizes).elements(traces[number])

    budget = max(2 * cost(trace_for(covered, usual) or 0, usual), CHEAP)
    seen = [usual]
    for sizes in found:
        is_possible = all(size >= 0 for axis, size in sizes.items() if axis.dim is not None)
        number = trace_for(covered, sizes)
        if (
            is_possible
            and sizes not in seen
            and number is not None
            and cost(number, sizes) <= budget
        ):
            seen.append(sizes)
            yield sizes
