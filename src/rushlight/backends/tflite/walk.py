"""Applies the rules node by node, in integers wherever the program's quantization allows.

An edge program spells an integer layer as floats between `dequantize` and `quantize` nodes. Those
become no operator here: a dequantized value stays int8, and a layer looks ahead to the `quantize`
that its result will reach.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx import Node, map_arg
from torch.utils import _pytree as pytree

from rushlight.backends.layout import Order, row_major
from rushlight.backends.partitioning import Constants, Declined, need
from rushlight.backends.tflite.builder import Builder
from rushlight.backends.tflite.graph import (
    GREATEST,
    LEAST,
    Operator,
    Quantization,
    Tensor,
    constant,
)
from rushlight.backends.tflite.operand import Operand, Reshaped
from rushlight.backends.tflite.rules import RULES
from rushlight.exir import conversions, graphs
from rushlight.exir.conversions import DEQUANTIZE, DEQUANTIZE_CHANNELS, QUANTIZE
from rushlight.exir.traits import FREE_IN_TFLITE, PASSING_ROUNDING

MOST_DIMENSIONS = 5
_PASSING = PASSING_ROUNDING & RULES.keys()


def _quantization(scheme: conversions.Scheme) -> Quantization | None:
    """None unless it is int8 over the whole range."""
    whole = scheme.dtype == torch.int8 and scheme.least <= LEAST + 1 and scheme.greatest == GREATEST
    return Quantization.of(scheme.scale, scheme.zero) if whole else None


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, Operand | Reshaped)


def _values(tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(tree, _is_value) if _is_value(leaf)]


def _map_values(function: Callable[[Any], Any], tree: Any) -> Any:
    return pytree.tree_map(lambda x: function(x) if _is_value(x) else x, tree, is_leaf=_is_value)


def _memory(value: Operand | Reshaped) -> Operand:
    return value.source if isinstance(value, Reshaped) else value


class Walk:
    """With `check`, for a target that lacks some operators, nothing may be computed in float."""

    def __init__(
        self, constants: Constants, check: Callable[[Operator], None] | None = None
    ) -> None:
        self.builder = Builder(check) if check else Builder()
        self.held: dict[Node, Any] = {}
        self._constants, self._integers_only = constants, check is not None
        self._destinations: dict[Node, Quantization | None] = {}

    def given(self, node: Node, order: Order | None = None) -> Tensor:
        """Make a node an input of the graph."""
        value: Any = node.meta.get("val")
        _need_plain(value)
        readers = map(_quantization, conversions.schemes_reading(node))
        order = order or row_major(value.dim())
        shape, dtype = tuple(value.shape[dim] for dim in order), _type_name(value)
        tensor = Tensor(shape, dtype, next(readers, None), name=node.name)
        self.held[node] = Operand.of(tensor, order)
        return tensor

    def result(self, node: Node) -> Operand:
        """A node's value, with the type that it has in PyTorch."""
        self.builder.name, self.builder.wanted = node.name, None
        x = self._settled(self._lookup(node))
        return self.builder.converted(x, None) if node.meta["val"].is_floating_point() else x

    def is_constant(self, node: Node) -> bool:
        values = _values(self.held.get(node))
        return node in self._constants or (bool(values) and _memory(values[0]).is_constant)

    def write_all(self, calls: list[Node]) -> dict[Node, str]:
        """Write what can be written, and give the reason for each node that cannot."""
        reasons = {}
        for node in calls:
            if node.target is operator.getitem and node.args[0] in reasons:
                continue
            try:
                self.held[node] = self._written(node)
            except Declined as declined:
                reasons[node] = str(declined)
            for value in _values(self.held.get(node)):
                _memory(value).tensor.shared |= len(node.users) > 1
        return reasons

    def _lookup(self, node: Node) -> Any:
        if node in self._constants:
            return _constant(self._constants[node])
        if node not in self.held:
            self.given(node)
        return self.held[node]

    def _written(self, node: Node) -> Any:
        target: Any = node.target
        self.builder.name = node.name
        if target is operator.getitem:
            items, index = map_arg(node.args, self._lookup)  # type: ignore[misc]
            return items[index]  # type: ignore[index]
        need(isinstance(target, torch._ops.OpOverload), "TFLite has no such operator")
        fixed = all(map(self.is_constant, node.all_input_nodes)) and not node.is_impure()
        need(fixed or target in (*RULES, QUANTIZE, DEQUANTIZE), "TFLite has no such operator")
        arguments: Any = map_arg(list(graphs.arguments_of(node).values()), self._lookup)
        if fixed:
            return self._folded(node, arguments)
        result = pytree.tree_leaves(node.meta["val"])[0]
        _need_plain(result)
        self.builder.shape = tuple(result.shape)
        if target in (QUANTIZE, DEQUANTIZE):
            return self._conversion(node, arguments[0])
        for value in (result, *graphs.value_of(node.all_input_nodes)):
            need(value.dtype == torch.float32, f"it has a tensor of type {_type_name(value)}")
        results = self._by_rule(node, arguments)
        if isinstance(results, list):
            taken = (user.args[1] for user in node.users)
            need(all(i in range(len(results)) for i in taken), "TFLite gives only its first result")
        return results

    def _by_rule(self, node: Node, arguments: list[Any]) -> Any:
        b, rule = self.builder, RULES[node.target]
        if not rule.lazy:
            arguments = _map_values(self._settled, arguments)
        if node.target in FREE_IN_TFLITE:
            return rule.write(b, *arguments)
        varying = [x for x in _values(arguments) if not _memory(x).is_constant]
        kinds = {x.quantization for x in _values(arguments)}
        b.wanted = self._destination(node)
        b.rounded = b.wanted is not None
        if not b.rounded and node.target in PASSING_ROUNDING and len(kinds) == 1:
            b.wanted = kinds.pop()
        if b.wanted and all(x.quantization for x in varying):
            try:
                return rule.write(b, *arguments)
            except Declined:
                if self._integers_only:
                    raise
        b.wanted, b.rounded = None, True
        # Even where floats will not do, the rule's own objection is the more useful one.
        results = rule.write(b, *_map_values(lambda x: self._converted(x, None), arguments))
        side = "result" if all(x.quantization for x in varying) else "input"
        need(not self._integers_only, f"its {side} is not quantized to int8")
        return results

    def _destination(self, node: Node) -> Quantization | None:
        """The one quantization that all uses of a result come to, if there is one."""
        if node not in self._destinations:
            found = {self._through(user) for user in node.users}
            self._destinations[node] = found.pop() if len(found) == 1 else None
        return self._destinations[node]

    def _through(self, user: Node) -> Quantization | None:
        if user.target is QUANTIZE:
            return _quantization(conversions.scheme_of(user))
        passes = user.target is operator.getitem or user.target in _PASSING
        return self._destination(user) if passes else None

    def _conversion(self, node: Node, x: Operand | Reshaped) -> Operand | Reshaped:
        quantization = _quantization(conversions.scheme_of(node))
        need(quantization, "it is quantized to something other than int8's whole range")
        if node.target is DEQUANTIZE:
            need(x.quantization == quantization, "its integers were quantized in another way")
        return self._converted(x, quantization)

    def _converted(self, x: Operand | Reshaped, quantization: Quantization | None) -> Any:
        converted = self.builder.converted(_memory(x), quantization)
        return x._replace(source=converted) if isinstance(x, Reshaped) else converted

    def _settled(self, x: Operand | Reshaped) -> Operand:
        return self.builder.view(x, x.shape) if isinstance(x, Reshaped) else x

    def _folded(self, node: Node, arguments: list[Any]) -> Any:
        """Compute on constants now. Weights stay integers through `dequantize` and views."""
        target: Any = node.target
        if target is DEQUANTIZE:
            stored, scale, zero = arguments[:3]
            return _with_scales(stored, Quantization.of(scale, zero))
        if target is DEQUANTIZE_CHANNELS:
            stored, scales, zeros, axis = arguments[:4]
            if zeros is None or not zeros.stored().any():
                by_channel = tuple(scales.stored().astype(np.float32).tolist())
                return _with_scales(stored, Quantization(by_channel, 0, axis % stored.rank))
        if target is torch.ops.aten.permute_copy.default:
            return arguments[0].permuted(arguments[1])
        given = map_arg((node.args, node.kwargs), self._lookup)
        args, kwargs = _map_values(lambda x: torch.tensor(x.real()), given)
        return pytree.tree_map_only(torch.Tensor, _constant, target(*args, **kwargs))


def _type_name(value: torch.Tensor) -> str:
    return str(value.dtype).removeprefix("torch.")


def _constant(data: torch.Tensor) -> Operand:
    need(data.dtype != torch.bfloat16, "it has a tensor of type bfloat16")
    return Operand.of(constant(data.detach().cpu().numpy(), _type_name(data)))


def _with_scales(x: Operand, quantization: Quantization) -> Operand:
    dequantized = Operand.of(constant(x.stored(), x.tensor.dtype, quantization))
    if x.tensor.dtype == "int8":
        return dequantized
    return Operand.of(constant(dequantized.real(), "float32"))


def _need_plain(value: Any) -> None:
    need(isinstance(value, torch.Tensor), "it works on a number, not a tensor")
    need(all(isinstance(size, int) for size in value.shape), "its shape is dynamic")
    need(value.dtype in (torch.float32, torch.int8), f"it has a tensor of type {_type_name(value)}")
    need(value.dim() <= MOST_DIMENSIONS, f"it has a tensor of {value.dim()} dimensions")
    need(value.numel() > 0, "it has an empty tensor")
