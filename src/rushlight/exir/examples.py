"""A method's example inputs, and others that are made from them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from rushlight.exir import graphs

_VARIATION = 0.25


class Axis(NamedTuple):
    """A dimension of one of a method's flat inputs, or with no dimension an integer input."""

    input: int
    dim: int | None

    @property
    def symbol(self) -> sympy.Symbol:
        """Its size. Unlike tracing's own symbols, this one may be 0 or 1."""
        return sympy.Symbol(f"size_{self.input}_{self.dim}", integer=True)

    def size_in(self, inputs: list[Any]) -> Any:
        value = inputs[self.input]
        return value if self.dim is None else value.shape[self.dim]


AxisSizes = Mapping[Axis, int]


@dataclass(frozen=True)
class Example:
    leaves: list[Any]
    tree: pytree.TreeSpec

    @classmethod
    def of_call(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Example:
        return cls(*pytree.tree_flatten((args, kwargs)))

    @classmethod
    def of_program(cls, program: ExportedProgram) -> Example:
        """What the program was traced with, or else inputs of the same sizes."""
        traced = graphs.traced_inputs(program)
        given = pytree.tree_leaves(program.example_inputs)
        if len(given) != len(traced):
            given = traced
        return cls(list(map(_stand_in, traced, given, strict=True)), program.call_spec.in_spec)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.tree.unflatten(self.copies())

    def copies(self) -> list[Any]:
        """The inputs, for a call that may change them."""
        return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), self.leaves)

    def resized(self, sizes: AxisSizes, part: int = 0) -> Example:
        """Cut short or repeated along each axis, so that the values stay typical.

        Each `part` starts where the one before it ends.
        """
        leaves = list(self.leaves)
        for axis, size in sizes.items():
            if axis.dim is None:
                leaves[axis.input] = size
            elif axis.size_in(leaves) != size:
                leaves[axis.input] = _resized(leaves[axis.input], axis.dim, size, part)
        return Example(leaves, self.tree)

    def varied(self, seed: int) -> Example:
        """Other floats of the same signs. Zeros and infinities stay, as they may be a mask."""
        generator = torch.Generator().manual_seed(seed)

        def vary(x: torch.Tensor) -> torch.Tensor:
            if not x.is_floating_point() or x.is_meta:
                return x
            share, wide = torch.rand(x.shape, generator=generator), x.detach().double()
            return (wide * (1 - _VARIATION * share) if wide.any() else share).to(x.dtype)

        return Example(pytree.tree_map_only(torch.Tensor, vary, self.leaves), self.tree)

    def repeated(self) -> list[Example]:
        """Three calls with different values, as state shows only in later ones."""
        return [self, self.varied(seed=1), self.varied(seed=2)]

    def attempts_at(self, sizes: AxisSizes, part: int = 0) -> Iterator[Example]:
        """Inputs of those sizes. Integers may be lengths or indices, which must shrink as well."""
        resized = self.resized(sizes, part)
        yield resized
        shrunk = [size for axis, size in sizes.items() if size < axis.size_in(self.leaves)]
        if shrunk and any(map(_holds_integers, self.leaves)):
            for limit in (min(shrunk), max(min(shrunk) - 1, 0)):
                leaves = [
                    x.clamp(max=min(limit, torch.iinfo(x.dtype).max)) if _holds_integers(x) else x
                    for x in resized.leaves
                ]
                yield Example(leaves, self.tree)


def _holds_integers(value: Any) -> bool:
    return torch.is_tensor(value) and value.dtype in (torch.int32, torch.int64)


def _resized(tensor: torch.Tensor, dim: int, size: int, part: int) -> torch.Tensor:
    if not tensor.shape[dim]:
        return tensor.new_zeros(*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])
    return tensor.detach().index_select(dim, (torch.arange(size) + part * size) % tensor.shape[dim])


def _stand_in(traced: Any, given: Any) -> Any:
    if not torch.is_tensor(traced):
        return _hint(traced)
    shape = [_hint(size) for size in traced.shape]
    is_real = type(given) is torch.Tensor and not given.is_meta
    if is_real and list(given.shape) == shape and given.dtype == traced.dtype:
        return given
    return torch.zeros(shape, dtype=traced.dtype)


def _hint(value: Any) -> Any:
    return value.node.hint if isinstance(value, torch.SymInt) else value
