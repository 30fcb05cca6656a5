"""Moves work that depends only on weights to load time."""

from dataclasses import replace

from rushlight.compiler.dtypes import INT8, UINT8
from rushlight.compiler.ir.expression import Check, Load, Lookup
from rushlight.compiler.ir.graph import (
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
    needed_by,
    private,
)
from rushlight.compiler.ir.index import Symbol, lower, upper
from rushlight.compiler.ir.term import Term, free, rewrite, walk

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


def fold_constants(methods: list[Method], prepare: Method) -> None:
    """Move the constant tensors of all methods to `prepare`, each once."""
    shared: dict[object, Tensor] = {}
    replacements: dict[Tensor, Tensor] = {}

    def unique(tensor: Tensor) -> Tensor:
        key = tensor.shape, tensor.private, tensor.row_major, tensor.definition
        return shared.setdefault(key, tensor)

    def redirect(part: Term, at_run_time: bool) -> Term | None:
        if not isinstance(part, Load) or not part.tensor.constant:
            return None
        tensor = replacements.get(part.tensor, part.tensor)
        if at_run_time and isinstance(tensor.definition, Stored):
            # A loaded method owns its weights, so it never reads the file.
            tensor = unique(replace(private(tensor, row_major=True), constant=True))
        return Load(part.dtype, tensor, *part.indices)

    for method in methods:
        for step in method.steps:
            folded = isinstance(step, Tensor) and step.constant
            step.map(lambda term: rewrite(term, lambda part: redirect(part, not folded)))  # noqa: B023
            if isinstance(step, Tensor) and folded:
                replacements[step] = unique(step)
    for method in methods:
        method.steps = [s for s in method.steps if not (isinstance(s, Tensor) and s.constant)]
    read = (each for method in methods for step in method.steps for each in step.operands)
    prepare.steps = list(needed_by(each for each in read if each.constant))
