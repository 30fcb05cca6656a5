"""Calls a loaded method as the exporter's interpreter calls a graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from rushlight.exir.examples import Example
from rushlight.runtime import Method
from rushlight.runtime.arguments import to_torch


def file_run(method: Method, program: ExportedProgram) -> Callable[[Example], list[Any]]:
    """Each call gives the results, flat, and then the inputs as it leaves them."""
    count = program.call_spec.out_spec.num_leaves

    def run(example: Example) -> list[Any]:
        inputs = example.copies()
        given = [x.resolve_conj().resolve_neg() if torch.is_tensor(x) else x for x in inputs]
        results = method.execute(given)
        own = results[len(results) - count :]
        return [*map(to_torch, own), *inputs]

    return run
