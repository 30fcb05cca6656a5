"""Finds the work that depends only on weights, and so can be done at load."""

from collections.abc import Callable, Sequence

from rushlight.compiler.dtypes import INT8, UINT8, DType
from rushlight.compiler.graph.expression import Check, Expr, Lookup
from rushlight.compiler.graph.index import Axis, Index, Symbol, lower, upper
from rushlight.compiler.graph.method import (
    Assembly,
    Formula,
    Given,
    Guard,
    Jump,
    Method,
    Routine,
    Stored,
    Tensor,
    Transfer,
    Update,
    compute,
)
from rushlight.compiler.graph.term import free, substitute, walk

# Folding keeps a result that is about the size of its operands, or else a table, such as sines
# of positions, up to this size. Masks and broadcasts are inlined, and never reach a buffer.
_TABLE_BYTES = 1 << 23


def depends_on_sizes(tensor: Tensor) -> bool:
    terms: list[object] = list(tensor.shape)
    match tensor.definition:
        case (Formula() as formula) | Update(formula=formula):
            terms += [formula.body, *formula.index, *(axis.extent for axis in formula.axes)]
        case Routine(arguments=arguments):
            terms += arguments
    return any(isinstance(each, Symbol) for term in terms for each in free(term))


def _is_constant(tensor: Tensor) -> bool:
    if isinstance(tensor.definition, Stored | Given):
        return isinstance(tensor.definition, Stored)
    if depends_on_sizes(tensor) or not all(each.constant for each in tensor.operands):
        return False
    operand_bytes = sum(each.most_bytes for each in tensor.operands)
    is_quantized = any(each.dtype in (INT8, UINT8) for each in tensor.operands)
    return tensor.most_bytes <= max(2 * operand_bytes, 0 if is_quantized else _TABLE_BYTES)


def _may_fail(tensor: Tensor) -> bool:
    parts = walk(tensor.looped.body, *tensor.looped.index) if tensor.looped else ()
    return any(isinstance(each, Lookup | Check) for each in parts)


def _may_stray(tensor: Tensor) -> bool:
    """Whether only a check on sizes keeps its loads in bounds."""
    return any(
        lower(index) < 0 or upper(index) >= upper(size)
        for load in (tensor.looped.loads if tensor.looped else ())
        for index, size in zip(load.indices, load.tensor.shape, strict=True)
    )


def find_constants(method: Method) -> None:
    branches = any(isinstance(step, Jump) for step in method.steps)
    guarded = any(isinstance(step, Guard) for step in method.steps)
    for tensor in method.tensors:
        # At load, a check would run even for a branch that no call takes.
        tensor.constant = _is_constant(tensor) and not (branches and _may_fail(tensor))
        tensor.constant = tensor.constant and not (guarded and _may_stray(tensor))
    # What lies within another tensor, or outside the method, is computed when that is.
    for step in method.steps:
        if isinstance(step, Transfer):
            within = step.tensors
        elif isinstance(step, Tensor) and not step.constant:
            definition = step.definition
            within = definition.operands if isinstance(definition, Assembly) else ()
            within = (definition.base,) if isinstance(definition, Update) else within
        else:
            continue
        for tensor in within:
            tensor.constant = False


def side_tensor(
    user: Tensor, shape: Sequence[Index], dtype: DType, element: Callable[..., Expr]
) -> Tensor:
    """A tensor beside a formula, which folds away if it depends only on weights."""
    tensor = compute(shape, dtype, element)
    tensor.private = tensor.row_major = True
    tensor.origin = user.origin
    reads_constants = all(each.constant for each in tensor.operands)
    tensor.constant = reads_constants and not depends_on_sizes(tensor)
    return tensor


def tabulated(user: Tensor, expr: Expr, axes: Sequence[Axis]) -> Expr:
    """The expression, read from a table over those of `axes` that it depends on."""
    used = [axis for axis in axes if axis in expr.free]

    def element(*i: Index) -> Expr:
        return substitute(expr, dict(zip(used, i, strict=True)))

    return side_tensor(user, [axis.extent for axis in used], expr.dtype, element)[used]
