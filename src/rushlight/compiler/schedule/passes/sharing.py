"""Keeps one copy of what packing would make twice."""

from rushlight.compiler.graph.expression import Load, Lookup
from rushlight.compiler.graph.index import Axis, prod, unflatten
from rushlight.compiler.graph.method import Method, Packing, Tensor, redirected
from rushlight.compiler.graph.term import find, replace, substitute, walk
from rushlight.compiler.schedule.algorithm import Tiled


def share_operands(method: Method) -> None:
    """Contractions of one input, such as Q, K and V, prepare it once."""
    regions = method.regions()
    first: dict[object, Tensor] = {}
    twins: dict[Tensor, Tensor] = {}

    for user in method.tensors:
        if isinstance(user.definition, Tiled):
            for each in user.operands:
                if each.private and not each.constant:
                    key = regions[each], each.shape, each.definition
                    twins[each] = first.setdefault(key, each)
            user.map(lambda term: redirected(term, twins))
    method.tidy()


def share_tables(method: Method) -> None:
    """An embedding is looked up in the packed weights of a matmul that has the same table."""
    packings = [each.packing for each in method.tensors if each.packing and each.constant]
    for tensor in method.tensors:
        if (
            tensor.formula is not None
            and not tensor.constant
            and not isinstance(tensor.formula, Tiled)
        ):
            rows = find(Lookup, tensor.formula.body)
            for row, packing in ((row, packing) for row in rows for packing in packings):
                if row.args[1] == packing.column.extent:
                    _read_packed(tensor, row, packing)
    method.tidy()


def _read_packed(tensor: Tensor, row: Lookup, packing: Packing) -> None:
    assert tensor.formula is not None
    if not {load.tensor for load in find(Load, packing.plain)} <= set(tensor.operands):
        return
    extents, parts = [axis.extent for axis in packing.depth], set(walk(tensor.formula.body))
    for axis in find(Axis, tensor.formula.body):
        point = dict(zip(packing.depth, unflatten(axis, extents), strict=True))
        plain, packed = (substitute(each, point | {packing.column: row}) for each in packing[:2])
        if axis.extent == prod(extents) and plain in parts:
            tensor.map(lambda term: replace(term, plain, packed))  # noqa: B023
