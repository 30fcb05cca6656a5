"""Moves work that depends only on weights, packing included, to load time."""

from dataclasses import replace

from rushlight.compiler.graph.expression import Load
from rushlight.compiler.graph.method import Method, Stored, Tensor, needed_by, private
from rushlight.compiler.graph.term import Term, rewrite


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
