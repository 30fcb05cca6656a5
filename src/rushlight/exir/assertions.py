"""A model's own checks, each as an `_assert_scalar` with its message."""

import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.exir import graphs, patches, places
from rushlight.exir.ranges.formulas import as_python
from rushlight.exir.size_graphs import dynamic_sizes, expression_of

aten = torch.ops.aten

MESSAGES = "check_messages"


@contextmanager
def recording_messages() -> Iterator[dict[str, str]]:
    """Tracing keeps the condition of a `torch._check`, but not what the model says about it."""
    messages: dict[str, str] = {}
    checks: list[tuple[torch.SymBool, str]] = []

    def recorded(
        check: Any, error_type: type, cond: Any, message: Callable[[], str] | None
    ) -> None:
        # The frames are this one, the patch's, `torch._check` or one of its kin, and their caller.
        caller = sys._getframe(3)
        package = caller.f_globals.get("__name__", "").partition(".")[0]
        if isinstance(cond, torch.SymBool) and package != "torch":
            line = linecache.getline(caller.f_code.co_filename, caller.f_lineno).strip()
            with cond.node.shape_env.suppress_guards():  # type: ignore[union-attr]
                text = str(message()) if callable(message) else line and f"{line} fails"
            checks.append((cond, text))
        check(error_type, cond, message)

    with patches.applied(check_messages=recorded):
        yield messages
    # Axes that share a `Dim` are known to be one symbol only now.
    for condition, text in checks:
        for relation in (condition.node._expr, condition.node.expr):
            messages.setdefault(_key(relation), text)


def add_message(program: ExportedProgram, condition: torch.SymBool, text: str) -> None:
    known = program.graph_module.meta.get(MESSAGES, {})
    program.graph_module.meta[MESSAGES] = known | {_key(condition.node._expr): text}


def restore_messages(program: ExportedProgram, messages: dict[str, str]) -> None:
    """A check with no message of its own gets its condition, in Python's notation."""
    names = {
        expression_of(size): name if axis is None else f"{name}.shape[{axis}]"
        for name, node in zip(graphs.input_names(program), graphs.user_inputs(program), strict=True)
        for axis, size in dynamic_sizes(node.meta.get("val"))
    }
    for node in graphs.all_nodes(program.graph):
        condition = node.target is aten._assert_scalar.default and graphs.value_of(node.args[0])
        if isinstance(condition, torch.SymBool) and (
            text := messages.get(_key(condition.node._expr))
        ):
            node.update_arg(1, text)
        elif condition is not False and str(node.args[1]).startswith("Runtime assertion failed"):
            node.update_arg(1, _described(condition, names, node))
    program.graph_module.meta[MESSAGES] = messages


def _described(condition: Any, names: dict[sympy.Symbol, str], node: Node) -> str:
    relation: Any = condition.node._expr if isinstance(condition, torch.SymBool) else sympy.true
    line = places.line_of_node(node)
    if not relation.free_symbols:
        return f"a size is not as {line} needs it"
    unknown = sorted(relation.free_symbols - names.keys(), key=str)
    letters = {each: f"n{k + 1}" if len(unknown) > 1 else "n" for k, each in enumerate(unknown)}
    source = f", for {' and '.join(letters.values())} from data" if letters else ""
    return f"{line} needs {as_python(relation, names | letters)}{source}"


def _key(relation: sympy.Basic) -> str:
    """The same for `n > 0` and `1 <= n`, since tracing rewrites one as the other."""
    if not isinstance(relation, sympy.core.relational._Inequality):
        return str(relation.canonical if relation.is_Relational else relation)
    margin = relation.gts - relation.lts
    return str(margin - 1 if margin.is_integer and relation.rel_op in ("<", ">") else margin)


def make_scalar(program: ExportedProgram) -> None:
    """Read the condition of each check on a tensor, and drop the checks on memory layout."""
    for node in graphs.all_nodes(program.graph):
        if node.target in (aten._assert_async.default, aten._assert_async.msg):
            tensor, message, *_ = *node.args, "A tensor that must be true is false"
            truth = graphs.insert_call(node, aten.ne.Scalar, tensor, 0)
            with node.graph.inserting_before(node):
                holds = node.graph.call_function(aten._local_scalar_dense.default, (truth,))
                check = node.graph.call_function(aten._assert_scalar.default, (holds, message))
            holds.meta, check.meta = graphs.origin(node) | {"val": True}, graphs.origin(node)
            node.graph.erase_node(node)
        elif node.target is aten._assert_scalar.default and _reads_layout(node):
            node.graph.erase_node(node)


def _reads_layout(node: Node) -> bool:
    numbers = (each for each in node.all_input_nodes if not torch.is_tensor(each.meta.get("val")))
    layout = aten.sym_storage_offset.default, aten.sym_stride.int
    return node.target in layout or any(map(_reads_layout, numbers))
