"""An XNNPACK graph under construction.

A tensor's axes stay in whatever order its producer left them, and are transposed only for a user
that needs another. So pictures stay channels-last from one edge of a partition to the other, and
a permutation costs nothing until then.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from rushlight.backends.layout import Order, after_permute, moves_between, row_major
from rushlight.backends.partitioning import need
from rushlight.formats import NamedDataStore
from rushlight.formats.xnnpack import graph, nodes
from rushlight.formats.xnnpack.payload import ALIGNMENT, NAMED, write_payload

Size: TypeAlias = int | torch.SymInt
Shape: TypeAlias = tuple[Size, ...]

DATATYPES = {torch.float32: graph.Datatype.fp32, torch.float16: graph.Datatype.fp16}


def is_static(*sizes: object) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def same_shape(left: Sequence[Size], right: Sequence[Size]) -> bool:
    pairs = zip(left, right, strict=False)
    return len(left) == len(right) and all(statically_known_true(a == b) for a, b in pairs)


@dataclass(eq=False)
class Value:
    shape: Shape
    """In memory order."""
    dtype: torch.dtype
    data: torch.Tensor | None = None
    producer: graph.Node | None = None
    shared: bool = False
    """Several nodes read it, so none may change how it is computed."""
    external: tuple[int, int] = (nodes.NO_VALUE, 0)
    """Its position among the call's arguments, and its flags."""
    number: int | None = None
    transposes: dict[Order, "Value"] = field(default_factory=dict)


class Operand(NamedTuple):
    """A tensor as PyTorch sees it: `value` holds its axes in `order`."""

    value: Value
    order: Order

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> Shape:
        return tuple(self.value.shape[self.order.index(dim)] for dim in range(self.rank))

    @property
    def data(self) -> torch.Tensor | None:
        """A constant's elements."""
        data = self.value.data
        return None if data is None else data.permute([*map(self.order.index, range(self.rank))])

    def permuted(self, dims: Sequence[int]) -> "Operand":
        return Operand(self.value, after_permute(self.order, dims))


def operand(shape: Sequence[Size], dtype: torch.dtype, data: Any = None) -> Operand:
    """A row-major tensor that no node computes."""
    need(dtype in DATATYPES, f"it has a tensor of type {dtype}")
    return Operand(Value(tuple(shape), dtype, data), row_major(len(shape)))


def constant(data: torch.Tensor) -> Operand:
    return operand(data.shape, data.dtype, data.detach())


class Builder:
    """Weights are only viewed until `finish`, so trying a node out costs next to nothing."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.nodes: list[graph.Node] = []
        self.result: Any = None
        """The fake value of the PyTorch node being written."""
        self.debug_handle = 0

    def add(
        self,
        operation: Callable[[int], nodes.Operation],
        order: Order,
        shape: Sequence[Size] | None = None,
    ) -> Operand:
        """Add `operation(its result's id)`. By default that result has the PyTorch node's shape."""
        like = self.result[0] if isinstance(self.result, list | tuple) else self.result
        sizes = like.shape if shape is None else shape
        need(len(order) > 0, "its result is a scalar")
        value = Value(tuple(sizes[dim] for dim in order), like.dtype)
        value.producer = graph.Node(operation(self._number(value)), self.debug_handle)
        self.nodes.append(value.producer)
        return Operand(value, order)

    def id_of(self, x: Operand | None, order: Order | None = None, alone: bool = False) -> int:
        """The value that holds `x` with its axes in `order`, by default row-major.

        With `alone`, no other node shares the transpose that this may take.
        """
        if x is None:
            return nodes.NO_VALUE
        order = row_major(x.rank) if order is None else order
        return self._number(self._arranged(x, order, alone))

    def reshape(self, x: Operand, shape: Sequence[Size]) -> Operand:
        if same_shape(x.shape, shape):
            return x
        if x.data is not None and is_static(*shape):
            return constant(x.data.reshape(shape))
        source, sizes = self.id_of(x), [size if isinstance(size, int) else 0 for size in shape]
        need(sum(not is_static(size) for size in shape) <= 1, "it has several dynamic sizes")
        order = row_major(len(shape))
        return self.add(
            lambda out: nodes.StaticReshape(len(sizes), sizes, source, out), order, shape
        )

    def give(self, x: Operand, position: int) -> None:
        """Make `x` the call's result at `position` among its arguments."""
        order = row_major(x.rank)
        value = self._arranged(x, order)
        if value.producer is None or value.external[1]:
            source = self._number(value)
            value = self.add(lambda out: nodes.Copy(source, out), order).value
        value.external = position, graph.EXTERNAL_OUTPUT

    def finish(self, arguments: int, store: NamedDataStore) -> bytes:
        """The payload. Its constants go to `store`, each under the hash of its bytes."""
        result = graph.Graph(nodes=self.nodes, num_externs=arguments)
        for number, value in enumerate(self.values):
            index = 0
            if value.data is not None:
                index, data = len(result.constant_data), value.data.cpu().numpy().tobytes()
                key = hashlib.sha256(data).hexdigest()
                store.add_named_data(key, data, ALIGNMENT)
                result.constant_data.append(graph.ConstantData(NAMED, len(data), key))
            dims = [max(optimization_hint(size), 1) for size in value.shape] or [1]
            tensor = graph.TensorValue(
                DATATYPES[value.dtype], len(dims), dims, index, *value.external, number
            )
            result.values.append(graph.Value(tensor))
            if tensor.flags:
                is_input = tensor.flags == graph.EXTERNAL_INPUT
                (result.input_ids if is_input else result.output_ids).append(number)
        return write_payload(result)

    def _number(self, value: Value) -> int:
        if value.number is None:
            need(len(value.shape) <= graph.MOST_DIMENSIONS, f"it has {len(value.shape)} dimensions")
            need(not any(is_static(n) and n == 0 for n in value.shape), "it has an empty tensor")
            value.number = len(self.values)
            self.values.append(value)
        return value.number

    def _arranged(self, x: Operand, order: Order, alone: bool = False) -> Value:
        if x.data is not None:
            # A value for each use, so that folding into one layer's weights leaves others alone.
            return constant(x.data.permute(order)).value
        if order == x.order:
            return x.value
        moves, made = moves_between(x.order, order), {} if alone else x.value.transposes
        if moves not in made:
            source, perm = self._number(x.value), list(moves)
            made[moves] = self.add(
                lambda out: nodes.StaticTranspose(len(perm), perm, source, out), order, x.shape
            ).value
        return made[moves]
