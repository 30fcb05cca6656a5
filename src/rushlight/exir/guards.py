"""What tracing assumed about the sizes of inputs, as assertions in the program."""

from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from rushlight.exir import graphs
from rushlight.exir.shapes import dynamic_inputs
from rushlight.exir.size_graphs import SizeReader, expression_of, linear

aten = torch.ops.aten


def guards_of(program: ExportedProgram) -> list[sympy.Expr]:
    """What tracing assumed about the inputs' sizes, as when the model branches on one."""
    mode = graphs.fake_mode_of(program.graph)
    if mode.shape_env is None:
        return []
    if program._guards_code and not mode.shape_env.guards:
        # A .pt2 keeps its guards only as code. Running that on symbolic inputs restores them.
        with mode:
            check = getattr(program.module(), "_guards_fn", lambda *inputs: None)
            check(*[node.meta["val"] for node in graphs.user_inputs(program)])
    return [guard.expr for guard in mode.shape_env.guards]


def assert_guards(program: ExportedProgram, guards: list[sympy.Expr]) -> None:
    """Turn guards into assertions, so that a size the trace is wrong for is an error."""
    shape_env = graphs.fake_mode_of(program.graph).shape_env
    if shape_env is None or program.graph_module.meta.get("guards_asserted"):
        return
    program.graph_module.meta["guards_asserted"] = True
    start = graphs.after_inputs(program.graph)
    reader, labels, composite = SizeReader(start), dict[sympy.Symbol, Any](), []
    for name, node, axis, size in dynamic_inputs(program):
        symbol = reader.read(node, axis, expression_of(size))
        _, scale, offset = linear(expression_of(size)) or (symbol, 1, 0)
        label = sympy.Symbol(name if axis is None else f"{name}.shape[{axis}]")
        labels.setdefault(symbol, (label - offset) / scale)
        if symbol.is_Dummy:
            composite.append(sympy.Eq(symbol, expression_of(size)))
    for guard in dict.fromkeys([*map(shape_env.replace, guards), *composite]):
        if guard.free_symbols <= set(reader.known) and (
            guard in composite or shape_env._maybe_evaluate_static(guard, axioms=()) is None
        ):
            message = f"The model was exported for sizes where {guard.xreplace(labels)}"
            arguments = reader.compute(guard), message
            with program.graph.inserting_before(start):
                program.graph.call_function(aten._assert_scalar.default, arguments)
