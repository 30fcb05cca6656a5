"""Branches and loops, as jumps.

What a branch gives or a loop carries is a variable: a value that is assigned more than once.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.fx import Graph, GraphModule, Node

from rushlight.exir import graphs, size_graphs
from rushlight.exir.emit.plan import PlanBuilder, Slot
from rushlight.exir.emit.scalars import emit_scalar_operation
from rushlight.formats import schema

aten, higher_order = torch.ops.aten, torch.ops.higher_order


class Emitter(Protocol):
    builder: PlanBuilder

    def allocate(self, example: Any) -> Slot: ...

    def inline(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        """Emit a graph's instructions here, and give its results."""


def _cond(
    emitter: Emitter, node: Node, chosen: Any, first: GraphModule, second: GraphModule, given: Any
) -> list[Slot]:
    plan = emitter.builder
    results = [emitter.allocate(example) for example in node.meta["val"]]
    to_second = plan.jump_unless(_truth(plan, chosen, graphs.value_of(node.args[0])))
    _assign(plan, results, emitter.inline(first.graph, given))
    to_end = plan.jump_unless(False)
    plan.land(to_second)
    _assign(plan, results, emitter.inline(second.graph, given))
    plan.land(to_end)
    return results


def _while_loop(
    emitter: Emitter, node: Node, test: GraphModule, body: GraphModule, initial: Any, others: Any
) -> list[Slot]:
    plan = emitter.builder
    carries = [emitter.allocate(example) for example in node.meta["val"]]
    _assign(plan, carries, initial)
    with plan.loop() as leave_unless:
        (goes_on,) = emitter.inline(test.graph, [*carries, *others])
        leave_unless(_truth(plan, goes_on, graphs.value_of(graphs.results(test.graph)[0])))
        _assign(plan, carries, emitter.inline(body.graph, [*carries, *others]))
    return carries


def _scan(
    emitter: Emitter, node: Node, body: GraphModule, initial: Any, sequences: Any, others: Any
) -> list[Slot]:
    plan, examples = emitter.builder, node.meta["val"]
    carries = [emitter.allocate(example) for example in examples[: len(initial)]]
    _assign(plan, carries, initial)
    operands = [*initial, *sequences, *others]
    known = [graphs.value_of(each) for group in node.args[1:] for each in group]  # type: ignore[union-attr]
    stacks: list[Any] = [
        example if example is None else _stack(emitter, example, operands, known)
        for example in examples[len(initial) :]
    ]
    length = emit_scalar_operation(plan, aten.sym_size.int, (sequences[0], 0), 0)
    position = plan.literal(0)
    _assign(plan, [position], [0])
    with plan.loop() as leave_unless:
        leave_unless(emit_scalar_operation(plan, operator.lt, (position, length), True))
        rows = []
        for sequence, example in zip(sequences, known[len(initial) :], strict=False):
            rows.append(row := emitter.allocate(example.new_empty(example.shape[1:])))
            plan.call(
                "aten::select_copy", "int_out", [sequence, plan.literal(0), position, row, row]
            )
        results = emitter.inline(body.graph, [*carries, *rows, *others])
        following = emit_scalar_operation(plan, operator.add, (position, 1), 0)
        for stack, row in zip(stacks, results[len(carries) :], strict=True):
            if stack is not None:
                plan.call("executorch_prim::et_copy_index", "tensor", [stack, row, position])
        _assign(plan, [*carries, position], [*results[: len(carries)], following])
    return [*carries, *stacks]


def _map(emitter: Emitter, node: Node, body: GraphModule, sequences: Any, others: Any) -> Any:
    return _scan(emitter, node, body, [], sequences, others)


CONTROL_FLOW: dict[Any, Callable[..., list[Slot]]] = {
    higher_order.cond: _cond,
    higher_order.while_loop: _while_loop,
    higher_order.scan: _scan,
    higher_order.map_impl: _map,
}


def _stack(emitter: Emitter, example: torch.Tensor, operands: list[Any], known: list[Any]) -> Slot:
    """The tensor that a loop fills. It gets its shape first, since there may be no rows."""
    plan = emitter.builder
    sizes = emitter.inline(size_graphs.shape_from(known, example), operands)
    stack = emitter.allocate(example)
    # ExecuTorch resizes it as rows arrive.
    plan.tensor_at(stack.index).shape_dynamism = schema.TensorShapeDynamism.DYNAMIC_BOUND
    shape = plan.literal(sizes, torch.ListType.ofInts())
    plan.call("aten::empty", "out", [shape, plan.literal(None), stack, stack])
    return stack


def _truth(plan: PlanBuilder, value: Any, example: Any) -> Any:
    if not torch.is_tensor(example) or example.dtype == torch.bool:
        return value
    truth = plan.tensor(torch.bool, [1] * example.dim())
    plan.call("aten::ne", "Scalar_out", [value, plan.literal(0), truth, truth])
    return truth


def _assign(plan: PlanBuilder, variables: Sequence[Slot], values: Sequence[Any]) -> None:
    """Assign all at once: a value that is another of the variables is set aside first."""
    changes = [(v, new) for v, new in zip(variables, values, strict=True) if new is not v]
    settled = [plan.duplicate(new) if new in variables else new for _, new in changes]
    for (variable, _), value in zip(changes, settled, strict=True):
        if value is not None:
            plan.assign(variable, plan.literal(value))
