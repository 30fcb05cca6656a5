"""Deciding from calibration which tensors share a range, and which are not rounded after all.

An operator that only moves values runs on integers if its operands and result share a range. That
range may be far too coarse for another of an operand's readers, or for one that takes a part of the
result. So every tensor is observed on its own, and the ranges are joined afterwards.
"""

import copy
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from rushlight.exir import graphs
from rushlight.exir.traits import CLAMPS, MAX_POOLS, MOVING, PARTS, may_pool_only_padding
from rushlight.quantization.histogram import Histogram
from rushlight.quantization.layers import SUMS
from rushlight.quantization.observers import RangeObserver, observer_at
from rushlight.quantization.regions import shares_range

# How many times its own noise a reader may get from another tensor's range. A delegate cannot run
# an operator whose operands are not rounded, so it takes more before it gives that up.
_TOLERANCE, _DELEGATE_TOLERANCE = 2, 8
_IS_PROBE = "rushlight_is_probe"


def observe_apart(module: GraphModule) -> None:
    """Give each observed tensor an observer of its own."""
    _probe_parts(module)
    for node, observer in _observed(module).items():
        node.target = f"range_of_{node.name}"
        module.add_module(node.target, copy.deepcopy(observer))
    module.recompile()


def settle(module: GraphModule, for_delegate: bool) -> dict[Node, str]:
    """Choose the ranges. Gives the reason for each node whose input no range can hold."""
    ranges = _Ranges(module)
    ranges.drop_roundings(_DELEGATE_TOLERANCE if for_delegate else _TOLERANCE)
    ranges.drop_probes()
    ranges.share()
    ranges.drop_empty_ranges(only_inputs=for_delegate)
    graphs.erase_unused(_observed(module))
    module.recompile()
    return ranges.reasons


def _probe_parts(module: GraphModule) -> None:
    """Observe the parts that float operators take of rounded tensors, only to learn their size."""
    observed = _observed(module)
    rounded_by = {node: node for node in observed}
    for node in list(module.graph.nodes):
        sources = [rounded_by[each] for each in node.all_input_nodes if each in rounded_by]
        if node.target not in MOVING or not sources:
            continue
        rounded_by[node] = sources[0]
        if node.target in PARTS and observed.keys().isdisjoint(node.users):
            with module.graph.inserting_after(node):
                probe = module.graph.call_module(str(sources[0].target))
            node.replace_all_uses_with(probe)
            probe.args, probe.meta[_IS_PROBE], rounded_by[probe] = (node,), True, sources[0]


def _observed(module: GraphModule) -> dict[Node, RangeObserver]:
    found = ((node, observer_at(module, node)) for node in module.graph.nodes)
    return {node: observer for node, observer in found if isinstance(observer, RangeObserver)}


class _Demand(NamedTuple):
    """How little noise a reader asks of its operand."""

    onward: float
    """For the roundings that it hands the values on to."""
    is_used: bool
    """Whether it also computes with them as they are."""

    def given(self, own_noise: float) -> float:
        return min(self.onward, own_noise) if self.is_used else self.onward


def _demand_of(node: Node, of_users: list[_Demand]) -> _Demand:
    if shares_range(node) or node.target in MOVING:
        slack = 1
    elif node.target in SUMS or node.target in CLAMPS:
        slack = 2  # A ReLU halves a range in any model.
    else:
        return _Demand(math.inf, True)
    onward = min((each.onward for each in of_users), default=math.inf)
    return _Demand(slack * onward, any(each.is_used for each in of_users))


class _Ranges:
    """A *rounding* is an observer's node, which will become a quantize and a dequantize."""

    def __init__(self, module: GraphModule) -> None:
        self._module, self._observers = module, _observed(module)
        self._seen = {node: each.histogram() for node, each in self._observers.items()}
        self._after_empty_windows = self._downstream_of_empty_windows()
        self._groups = {node: [node] for node in self._observers}
        self._shared = dict(self._seen)
        self._bearable: dict[Node, float] = {}
        """The least noise that any remaining reader of a rounding asks for."""
        self.reasons: dict[Node, str] = {}

    def drop_roundings(self, tolerance: float) -> None:
        """Hand a reader the floats where the tensor's own range would already be too coarse."""
        demands: dict[Node, _Demand] = {}
        for node in reversed(self._module.graph.nodes):
            if node not in self._observers:
                demands[node] = _demand_of(node, [demands[user] for user in node.users])
                continue
            seen, fault = self._seen[node], self._fault(node)
            noise = seen.noise(seen.limits)
            own = math.inf if fault or not noise else noise
            wishes = {reader: demands[reader].given(own) for reader in node.users}
            demands[node] = _Demand(min(wishes.values(), default=own), math.isinf(own))
            for reader, wish in wishes.items():
                if fault or noise > tolerance * wish:
                    self._bypass(node, reader, fault)
            self._bearable[node] = min((wishes[reader] for reader in node.users), default=own)

    def drop_probes(self) -> None:
        for probe in [node for node in self._observers if _IS_PROBE in node.meta]:
            graphs.replace(probe, probe.all_input_nodes[0])
            del self._observers[probe]

    def share(self) -> None:
        # Operators with one operand first, since a part of a join may keep its own range.
        for node, reader, result in sorted(self._links(), key=lambda link: _joins(link[1])):
            merged = self._merge(node, result, always=not _joins(reader))
            if not merged and list(reader.users) == [result]:
                self._requantize(node, reader, result)
        for node, observer in self._observers.items():
            observer.shared = self._shared[node]

    def drop_empty_ranges(self, only_inputs: bool) -> None:
        """Zeros say nothing of later values, least of all those of an input or of state."""
        for node, observer in self._observers.items():
            is_input = any(n.all_input_nodes[0].op == "placeholder" for n in self._groups[node])
            if not len(self._shared[node].values) and (is_input or not only_inputs):
                reason = "was always zero in calibration" if observer.has_observed() else ""
                for reader in list(node.users):
                    self._bypass(node, reader, reason)

    def _fault(self, node: Node) -> str:
        """Why no range can hold a tensor, if none can."""
        if node in self._after_empty_windows:
            return "may come from a max pool's window of only padding"
        if not self._observers[node].is_finite() and not self._is_pooled_padding(node):
            return "held NaN or infinity in calibration"
        return "held a mask's fill in calibration" if self._seen[node].is_masked() else ""

    def _downstream_of_empty_windows(self) -> set[Node]:
        """Minus infinity may reach these at sizes that calibration never met."""
        reached: set[Node] = set()
        for node in self._module.graph.nodes:
            passes_on = node in self._observers or node.target in MOVING or node.target in SUMS
            if passes_on and not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
            elif node.target in MAX_POOLS:
                x, _, _, padding, dilation, _ = graphs.arguments_of(node).values()
                x = x.all_input_nodes[0] if observer_at(self._module, x) else x
                lengths = graphs.value_of(x).shape[-MAX_POOLS[node.target] :]
                if may_pool_only_padding(lengths, padding, dilation):
                    reached.add(node)
        return reached

    def _is_pooled_padding(self, node: Node) -> bool:
        """The least integer may stand for padding of minus infinity that no maximum picks."""
        results = [result for reader in node.users for result in self._results(reader)]
        return (
            node.all_input_nodes[0].target is torch.ops.aten.pad.default
            and all(reader.target in MAX_POOLS for reader in node.users)
            and len(results) == len(node.users)
            and all(self._observers[result].is_finite() for result in results)
        )

    def _results(self, node: Node) -> Iterator[Node]:
        """The roundings of a node's results."""
        for user in node.users:
            if user in self._observers:
                yield user
            elif user.target is operator.getitem:
                yield from self._results(user)

    def _links(self) -> list[tuple[Node, Node, Node]]:
        """Roundings on either side of an operator that only moves values."""
        return [
            (node, reader, result)
            for node in self._observers
            for reader in filter(shares_range, node.users)
            for result in self._results(reader)
            if result.users
        ]

    def _merge(self, first: Node, second: Node, always: bool) -> bool:
        if self._groups[first] is self._groups[second]:
            return True
        group = self._groups[first] + self._groups[second]
        merged = self._shared[first] + self._shared[second]
        if not always and any(self._is_hurt(node, merged) for node in group):
            return False
        for node in group:
            self._groups[node], self._shared[node] = group, merged
        return True

    def _is_hurt(self, node: Node, merged: Histogram) -> bool:
        seen = self._seen[node]
        borne = max(_TOLERANCE * self._bearable[node], seen.noise(self._shared[node].limits))
        return seen.noise(merged.limits) > borne

    def _requantize(self, node: Node, reader: Node, result: Node) -> None:
        """Round a part again, to the range of what it joins."""
        with self._module.graph.inserting_before(reader):
            again = self._module.graph.call_module(str(result.target), (node,))
        reader.replace_input_with(node, again)

    def _bypass(self, node: Node, reader: Node, reason: str) -> None:
        reader.replace_input_with(node, node.all_input_nodes[0])
        if reason:
            self.reasons[reader] = reason


def _joins(node: Node) -> bool:
    return isinstance(node.args[0], list | tuple)
