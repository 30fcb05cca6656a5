"""Measuring the inputs of int4 layers on samples, so that their weights round with feedback.

The statistics of all layers together can outweigh a model. So the samples pass through it side by
side, and each layer's weights are rounded as soon as all the samples have reached it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node

from rushlight.exir import graphs, tracing
from rushlight.quantization.calibration import checked_samples
from rushlight.quantization.gptq import Moments
from rushlight.quantization.layers import EMBEDDING, LINEAR, weight_of
from rushlight.quantization.observers import Int4WeightObserver, observer_at
from rushlight.quantization.unlifting import tensor_of

_MOST_SAMPLES, _MOST_ROWS = 1024, 1 << 15

Values = dict[Node, Any]


def round_with_feedback(
    program: ExportedProgram,
    module: GraphModule,
    samples: Any,
    progress: Callable[[str], None],
    label: str = "",
) -> None:
    """Has each int4 observer choose its weights. Every sample meets the state as it starts."""
    groups = _weights_by_inputs(module)
    stops = [node for node in module.graph.nodes if any(node in inputs for inputs in groups)]
    if not stops:
        return
    walk, state = _Walk(module, stops), [tensor for _, tensor in graphs.state_of(program).values()]
    runs: dict[str, Values] = {}
    rows = 0
    for what, given in checked_samples(program, samples, progress, label):
        # A loader may fill the same memory again.
        copies = [each.clone() if torch.is_tensor(each) else each for each in given]
        runs[what] = dict(zip(graphs.placeholders(module.graph), [*state, *copies], strict=True))
        rows += walk.advance(what, runs[what], stops[0]).shape[:-1].numel()
        if rows >= _MOST_ROWS or len(runs) == _MOST_SAMPLES:
            break

    moments: dict[frozenset[Node], Moments] = {}
    for count, stop in enumerate(stops, 1):
        progress(f"Rounding weights{label}: step {count} of {len(stops)}")
        values = [walk.advance(what, run, stop) for what, run in runs.items()]
        for inputs in (each for each in groups if stop in each):
            moments.setdefault(inputs, Moments(values[0].shape[-1])).add(values)
            if inputs.isdisjoint(stops[count:]):
                _round(module, groups[inputs], moments.pop(inputs))


def _weights_by_inputs(module: GraphModule) -> dict[frozenset[Node], list[Node]]:
    """Observed int4 weights, by the values that they multiply. Q, K and V are one group."""
    inputs: dict[Node, set[Any]] = {}
    for layer in module.graph.find_nodes(op="call_function", target=LINEAR):
        if isinstance(observer_at(module, weight_of(layer)), Int4WeightObserver):
            inputs.setdefault(weight_of(layer), set()).add(layer.args[0])
    groups: dict[frozenset[Node], list[Node]] = {}
    for weight, read in inputs.items():
        groups.setdefault(frozenset(read), []).append(weight)
    return groups


def _round(module: GraphModule, weights: list[Node], moments: Moments) -> None:
    is_table = any(user.target is EMBEDDING for weight in weights for user in weight.users)
    feedback = moments.feedback(is_table)
    for weight in weights:
        observer_at(module, weight).choose(tensor_of(module, weight.all_input_nodes[0]), feedback)


class _Walk:
    """Runs a sample from one stop to the next, keeping only the values that later stops need."""

    def __init__(self, module: GraphModule, stops: list[Node]) -> None:
        self._interpreter = Interpreter(module, garbage_collect_values=False)
        # Each stop's nodes, with the values that each is the last to read.
        self._legs: dict[Node, list[tuple[Node, list[Node]]]] = {stop: [] for stop in stops}
        needed: set[Node] = set()
        for node in reversed(module.graph.nodes):
            if node in self._legs:
                leg = self._legs[node]
            elif node not in needed or node.op == "placeholder":
                continue
            leg.insert(0, (node, [each for each in node.all_input_nodes if each not in needed]))
            needed.update(node.all_input_nodes)

    def advance(self, what: str, values: Values, stop: Node) -> torch.Tensor:
        if stop not in values:
            self._interpreter.env = values
            with torch.no_grad(), tracing.failures_as_export_errors(f"{what} made the model fail"):
                for node, finished in self._legs[stop]:
                    values[node] = self._interpreter.run_node(node)
                    for each in finished:
                        del values[each]
        return values[stop]
