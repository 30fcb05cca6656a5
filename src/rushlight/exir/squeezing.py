"""`squeeze` on an axis whose size depends on data, as in `x[mask].squeeze(0)`.

PyTorch drops the axis when it has one element, and tracing assumes that it never does. No trace
can branch on that, so such a call must fail rather than go on with another shape.
"""

import operator
import warnings

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils import _pytree as pytree

from rushlight.errors import ExportWarning
from rushlight.exir import assertions, graphs, places

aten = torch.ops.aten


def doubtful_squeezes(program: ExportedProgram) -> list[tuple[Node, int]]:
    """Each such call with its axis."""
    found = []
    for node in graphs.all_nodes(program.graph):
        if getattr(node.target, "overloadpacket", None) in (aten.squeeze, aten.squeeze_):
            source, *given = graphs.arguments_of(node).values()
            shape = graphs.value_of(source).shape
            dims = pytree.tree_leaves(given) if given else range(len(shape))
            found += [(node, dim) for dim in dims if shape and _may_be_one(shape[dim])]
    return found


def _may_be_one(size: int | torch.SymInt) -> bool:
    return has_free_unbacked_symbols(size) and not statically_known_true(size != 1)


def check_squeezes(program: ExportedProgram) -> None:
    for node, dim in doubtful_squeezes(program):
        line = places.line_of_node(node)
        size = graphs.insert_call(node, aten.sym_size.int, node.args[0], dim)
        holds = graphs.insert_call(node, operator.ne, size, 1)
        problem = f"{line} squeezes an axis whose size depends on data"
        message = f"{problem}, and it is 1"
        assertions.add_message(program, graphs.value_of(holds), message)
        with node.graph.inserting_before(node):
            check = node.graph.call_function(aten._assert_scalar.default, (holds, message))
        check.meta = graphs.origin(node)
        warnings.warn(
            f"{problem}. A call in which that size is 1 will be refused, as the number of axes "
            "cannot depend on data. Name the other axis, as in squeeze(1), or use flatten().",
            ExportWarning,
            stacklevel=2,
        )
