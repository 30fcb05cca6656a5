"""A quantized file is meant to differ from PyTorch. This measures by how much."""

import math
from typing import Any

import torch
from torch.export import ExportedProgram

from rushlight.exir import agreement
from rushlight.exir.edge import to_edge_program
from rushlight.exir.examples import Example
from rushlight.exir.interpreter import GraphRun

_SUSPICIOUS = 0.5
_MARGIN = 10


def relative_errors(actual: list[Any], expected: list[Any]) -> dict[int, float]:
    """By the position of each float result."""
    return {
        position: _relative_error(ours, theirs)
        for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True))
        if torch.is_tensor(theirs) and theirs.is_floating_point() and theirs.numel()
    }


def _relative_error(actual: Any, expected: torch.Tensor) -> float:
    """The norm of the error over that of the result less its mean, so no offset flatters it."""
    if not agreement.is_like(actual, expected):
        return math.inf
    finite = expected.isfinite()
    actual, expected = actual[finite].double(), expected[finite].double()
    error = float((actual - expected).norm().nan_to_num(math.inf, math.inf))
    if not error:
        return 0.0
    spread = float((expected - expected.mean()).norm()) or float(expected.norm())
    return error / spread if spread else math.inf


def not_due_to_quantizing(
    quantized: ExportedProgram,
    calls: list[Example],
    actual: list[Any],
    expected: list[Any],
    errors: dict[int, float],
) -> list[int]:
    """The results with a large error that PyTorch, rounding in the same places, does not make."""
    suspects = {position: error for position, error in errors.items() if error > _SUSPICIOUS}
    if not suspects:
        return []
    simulated = agreement.last_results(GraphRun(quantized), calls)
    departing = {
        position: agreement.departure(actual[position], simulated[position])
        for position, error in suspects.items()
        if _MARGIN * _relative_error(simulated[position], expected[position]) < error
    }
    if not departing:
        return []
    return agreement.unexplained(
        to_edge_program(quantized), calls, departing, agreement.FLOAT16_NOISE
    )
