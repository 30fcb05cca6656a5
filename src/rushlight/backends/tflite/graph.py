"""A TFLite graph in memory. It is whatever its outputs depend on, so nothing is ever deleted."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

LEAST, GREATEST = -128, 127
SAME, VALID = 0, 1
# The clamps that TFLite has a name for, as operators and as activations fused into others.
CLAMPS: dict[tuple[float, float], str] = {
    (0, np.inf): "RELU",
    (-1, 1): "RELU_N1_TO_1",
    (0, 6): "RELU6",
}


class Quantization(NamedTuple):
    """`scale * (stored - zero)`, with one scale, or one for each position along `axis`."""

    scales: tuple[float, ...]
    zero: int = 0
    axis: int = 0

    @classmethod
    def of(cls, scale: float, zero: int = 0) -> Quantization:
        return cls((float(np.float32(scale)),), zero)

    @property
    def scale(self) -> float:
        (only,) = self.scales
        return only

    def stored(self, value: float) -> int:
        return int(np.clip(np.rint(value / self.scale) + self.zero, LEAST, GREATEST))


@dataclass(eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    quantization: Quantization | None = None
    data: np.ndarray | None = None
    name: str = ""
    producer: Operator | None = None
    shared: bool = False
    """Several nodes read it, so folding one of them into its producer would repeat that work."""


@dataclass(eq=False)
class Operator:
    code: str
    """A name in TFLite's `BuiltinOperator`."""
    inputs: list[Tensor | None]
    output: Tensor
    options: dict[str, Any]
    """Fields of the operator's table of options, by their names in the schema."""
    age: int = field(default_factory=itertools.count().__next__)


class Graph(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def operators(self) -> list[Operator]:
        found: set[Operator] = set()
        pending: list[Tensor | None] = list(self.outputs)
        for tensor in pending:
            if tensor and tensor.producer and tensor.producer not in found:
                found.add(tensor.producer)
                pending += tensor.producer.inputs
        return sorted(found, key=lambda operator: operator.age)


def constant(data: Any, dtype: str, quantization: Quantization | None = None) -> Tensor:
    array = np.asarray(data, dtype)
    return Tensor(array.shape, dtype, quantization, array)


def integers(*values: Any) -> Tensor:
    return constant(values, "int32")
