"""Runs an NPU's partition on this machine: LiteRT, on the graph that its compiler was given."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rushlight.backends.layout import CHANNELS_LAST
from rushlight.backends.tflite.extra import require
from rushlight.errors import FormatError, UnsupportedError

# Compile specs, which a board's runtime passes over.
GRAPH = "host_graph"
LAYOUTS = "host_layouts"
"""A byte for each input and then each output: 1 for channels-last."""
OMITTED = "no_host_graph"

Function = Callable[..., list[np.ndarray]]


def interpreted(model: bytes, layouts: bytes | None = None) -> Function:
    """The graph as a function of arrays in PyTorch's layout."""
    litert = require("ai_edge_litert.interpreter", "Running an NPU's graph on this machine")
    # NPUs are built to match the reference kernels. The faster ones round differently.
    interpreter = litert.Interpreter(
        model_content=model, experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()
    inputs = [each["index"] for each in interpreter.get_input_details()]
    outputs = [each["index"] for each in interpreter.get_output_details()]
    flags = layouts or bytes(len(inputs) + len(outputs))
    if len(flags) != len(inputs) + len(outputs):
        raise FormatError("the layouts do not match the graph's inputs and outputs")

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        for index, array, last in zip(inputs, arrays, flags[: len(inputs)], strict=True):
            interpreter.set_tensor(index, array.transpose(CHANNELS_LAST) if last else array)
        interpreter.invoke()
        results = zip(map(interpreter.get_tensor, outputs), flags[len(inputs) :], strict=True)
        return [np.moveaxis(array, 3, 1) if last else array for array, last in results]

    return run


def by_key(compile_specs: list[Any]) -> dict[str, bytes]:
    return {spec.key: bytes(spec.value) for spec in compile_specs}


def load(payload: bytes, compile_specs: list[Any]) -> Function:
    """The running side of a delegate whose payload only a board can run."""
    specs = by_key(compile_specs)
    if GRAPH not in specs:
        raise UnsupportedError(
            "it holds code for the NPU alone. To run it here, export it with Rushlight and keep "
            "the host graph: leave out --no-host-graph, or host_graph=False"
        )
    return interpreted(specs[GRAPH], specs.get(LAYOUTS))
