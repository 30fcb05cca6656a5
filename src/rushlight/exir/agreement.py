"""Whether two computations of one result differ by more than rounding explains."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from rushlight.exir import graphs
from rushlight.exir.examples import Example
from rushlight.exir.interpreter import GraphRun, NoisyRun
from rushlight.exir.randomness import is_random

FLOAT32_NOISE = 3e-5
"""As much as a layer's sums may be off, in another order or by Winograd's transforms."""
FLOAT16_NOISE = 1e-3
_TOLERANCE = 5e-4
_SEEDS = 2
_MARGIN = 4


def departure(actual: Any, expected: Any) -> float:
    """0 for results that agree, and infinity for ones of another kind or shape.

    Each element is judged by its own size and a typical one, so a huge value hides nothing.
    """
    if not torch.is_tensor(expected):
        if not isinstance(expected, int | float) or not isinstance(actual, int | float):
            return 0 if type(actual) is type(expected) and actual == expected else math.inf
        kind = torch.float64 if isinstance(expected, float) else torch.int64
        actual, expected = torch.tensor(actual).to(kind), torch.tensor(expected, dtype=kind)
    if not is_like(actual, expected):
        return math.inf
    if expected.is_complex():
        actual, expected = (torch.view_as_real(x.resolve_conj()) for x in (actual, expected))
    if not expected.is_floating_point():
        return math.sqrt(int((actual != expected).sum()))
    tolerance = max(_TOLERANCE, 8 * torch.finfo(expected.dtype).eps)
    least = torch.finfo(expected.dtype).tiny
    actual, expected = actual.detach().double(), expected.detach().double()
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    sizes = expected.abs()
    ordinary = sizes[sizes.isfinite() & (sizes > 0)]
    typical = float(ordinary.median()) if ordinary.numel() else 0
    errors = (actual - expected)[differs].abs() / (sizes[differs] + typical + least / tolerance)
    return float((errors.nan_to_num(1).clamp(max=1) - tolerance).relu().norm())


def departures(actual: list[Any], expected: list[Any]) -> dict[int, float]:
    """By the position of each result that does not agree."""
    found = enumerate(map(departure, actual, expected, strict=True))
    return {position: far for position, far in found if far}


def is_like(actual: Any, expected: Any) -> bool:
    """Whether both are tensors, of one type and shape."""
    are_tensors = torch.is_tensor(actual) and torch.is_tensor(expected)
    return are_tensors and actual.dtype == expected.dtype and actual.shape == expected.shape


def unexplained(
    edge: ExportedProgram,
    calls: Sequence[Example],
    departing: dict[int, float],
    noise: float = FLOAT32_NOISE,
) -> list[int]:
    """Which results of the last call depart by more than chance or small errors would make them.

    No fixed tolerance fits a difference that cancels, a threshold or a very deep network, so this
    measures how far each result moves when the program's arithmetic is disturbed.
    """
    unspecified = unspecified_results(edge)
    left = {n: far for n, far in departing.items() if n not in unspecified}
    try:
        clean = last_results(GraphRun(edge), calls)
    except Exception:
        return list(left)
    for seed in range(_SEEDS):
        for signed in (noise, -noise):
            if left:
                with suppress(Exception):  # The errors tripped one of the model's own checks.
                    noisy = last_results(NoisyRun(edge, signed, seed), calls)
                    left = {
                        n: far
                        for n, far in left.items()
                        if far > _MARGIN * departure(noisy[n], clean[n])
                    }
    return list(left)


def last_results(run: GraphRun, calls: Sequence[Example]) -> list[Any]:
    return [run(example) for example in calls][-1]


def unspecified_results(edge: ExportedProgram) -> set[int]:
    """The results that PyTorch does not determine, numbered as `GraphRun` gives them."""
    specs, inputs = edge.graph_signature.output_specs, graphs.inputs_of(edge)
    outputs = list(zip(specs, graphs.results(edge.graph), strict=True))
    tainted, count = {node for node in edge.graph.nodes if _is_unspecified(node)}, -1
    while count != len(tainted):  # State carries chance into later calls.
        count = len(tainted)
        for node in edge.graph.nodes:
            if not tainted.isdisjoint(node.all_input_nodes):
                tainted.add(node)
        changed = {spec.target for spec, value in outputs if value in tainted} - {None}
        tainted |= {n for n, spec in inputs.items() if {spec.target, spec.arg.name} & changed}
    written = (*graphs.STATE_MUTATIONS, OutputKind.USER_INPUT_MUTATION)
    results = [value for spec, value in outputs if spec.kind not in written]
    return {n for n, value in enumerate(results + graphs.user_inputs(edge)) if value in tainted}


def _is_unspecified(node: Node) -> bool:
    if node.target is torch.ops.aten.topk.default:
        return not graphs.arguments_of(node)["sorted"]
    inner = (each for body in graphs.bodies_of(node) for each in body.graph.nodes)
    return is_random(node) or any(map(_is_unspecified, inner))
