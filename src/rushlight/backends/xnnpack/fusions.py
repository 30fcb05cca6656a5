"""Finds the runs of nodes that XNNPACK can compute on integers.

A quantized model spells such an operator in floats, with its operands dequantized and its result
quantized. Those nodes go to a delegate together, and no float is ever made.
"""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch.fx import Node

from rushlight.backends.partitioning import need
from rushlight.backends.xnnpack.builder import Builder, Value
from rushlight.backends.xnnpack.conversions import stored_as
from rushlight.backends.xnnpack.rules import RULES
from rushlight.exir.conversions import QUANTIZE, dequantizes, dynamic_chain
from rushlight.exir.traits import CLAMPS, VIEWS
from rushlight.formats.xnnpack import nodes
from rushlight.formats.xnnpack.graph import PerTensor

_ENDINGS = {*VIEWS, *(CLAMPS & RULES.keys()), operator.getitem}

_LAYERS = (nodes.Convolution, nodes.FullyConnected)
_MOVES = (nodes.StaticReshape, nodes.StaticTranspose)
_SELECTS = (
    *(*_MOVES, nodes.StaticSlice, nodes.StaticConstantPad),
    *(nodes.Concatenate, nodes.MaxPooling2d),
)
_RESCALES = (nodes.Add, nodes.Subtract, nodes.Multiply, nodes.Clamp, nodes.GlobalAvgPooling2d)


class Fusion(NamedTuple):
    main: Node
    members: list[Node]
    """In an order that they can run in."""
    result: PerTensor | None
    """None for a layer whose input is quantized as it runs, and whose result is a float."""


def candidate(main: Node) -> Fusion | None:
    if main.target not in RULES:
        return None
    sources = [_source(each) for each in main.all_input_nodes]
    before = [node for source in sources for node in source]
    if not before:
        return None
    if any(map(dynamic_chain, before)):
        return Fusion(main, [*before, main], None)
    after = list(_path(main, lambda node: list(node.users), _ENDINGS))
    if not after or after[-1].target is not QUANTIZE or not (result := stored_as(after[-1])):
        return None
    return Fusion(main, [*before, main, *after], result)


def _path(node: Node, following: Callable[[Node], list[Node]], through: set) -> Iterator[Node]:
    while len(choices := following(node)) == 1:
        yield (node := choices[0])
        if node.target not in through:
            return


def _source(node: Node) -> list[Node]:
    """The nodes that dequantize an operand, if nothing else reads them."""
    path = [node]
    if node.target in VIEWS:
        path += _path(node, lambda view: view.all_input_nodes[:1], VIEWS)
    if not dequantizes(path[-1]) or any(len(each.users) > 1 for each in path):
        return []
    chain = dynamic_chain(path[-1])
    if any(user not in chain for each in chain[:-1] for user in each.users):
        return []
    return [*chain[:-1], *reversed(path)]


def require_kernels(builder: Builder, fusion: Fusion) -> None:
    """Decline what the rules wrote for a fusion, unless XNNPACK has it all for integers."""
    operations = [node.operation for node in builder.nodes]
    exact = (*_SELECTS, nodes.Convert, nodes.Clamp)
    working = [each for each in operations if not isinstance(each, exact)]
    need(len(working) <= 1, "its steps would each be rounded")
    if fusion.result is None:
        layers = [each for each in working if isinstance(each, _LAYERS)]
        is_quantized = layers and builder.values[layers[0].filter_id].quantization
        need(is_quantized, "it is not a layer with quantized weights")
        return
    for operation in operations:
        operands = [builder.values[n] for n in nodes.inputs_of(operation) if n is not None]
        result = builder.values[nodes.outputs_of(operation)[0]]
        if isinstance(operation, _LAYERS):
            need(all(each.quantization for each in operands), "an operand is a float")
        elif isinstance(operation, _SELECTS):
            same = all(each.quantization == result.quantization for each in operands)
            need(same, "its operands and its result have different ranges")
        elif not isinstance(operation, nodes.Convert):
            need(isinstance(operation, _RESCALES), "XNNPACK has it only for floats")
            _require_ratios(operation, list(map(_scale, operands)), _scale(result))


def _scale(value: Value) -> float:
    need(isinstance(value.quantization, PerTensor), "an operand lacks a single scale")
    return value.quantization.scale  # type: ignore[union-attr]


def _require_ratios(operation: nodes.Operation, scales: list[float], result: float) -> None:
    """XNNPACK's fixed-point multipliers cover only so much."""
    least = 2**-8 if isinstance(operation, nodes.Unary) else 2**-10
    if isinstance(operation, nodes.Multiply):
        scales, least = [scales[0] * scales[1]], 2**-16
    need(all(least <= each / result < 2**8 for each in scales), "its scales are too far apart")
