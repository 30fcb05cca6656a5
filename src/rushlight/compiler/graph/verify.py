"""What must hold of a graph after every pass. A breach is a fault of the compiler."""

from collections import Counter
from collections.abc import Collection

from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.expression import Apply, Load
from rushlight.compiler.graph.index import Axis
from rushlight.compiler.graph.method import Assembly, Buffer, Effect, Label, Method, Tensor
from rushlight.compiler.graph.term import Term, free, walk

_OF_ONE_TYPE = {
    primitives.add,
    primitives.sub,
    primitives.mul,
    primitives.div,
    *primitives.COMPARISONS,
}


class VerificationError(AssertionError):
    pass


def expect(holds: object, subject: object, rule: str) -> None:
    if not holds:
        raise VerificationError(f"{subject} {rule}")


class GraphVerifier:
    def __init__(self) -> None:
        self._sound: set[object] = set()
        """Most passes leave most formulas alone, so each is read once."""

    def verify(self, method: Method, loaded: Collection[Tensor] = ()) -> None:
        """`loaded` are the constants that are computed outside the method."""
        known = set(map(_memory_of, loaded))
        labels = {None, *(step for step in method.steps if isinstance(step, Label))}
        expect(len(set(method.steps)) == len(method.steps), method.name, "lists a step twice")
        for step in method.steps:
            written = step.written if isinstance(step, Effect) else (step,)
            if isinstance(step, Effect):  # a fusion group reads its own parts
                known.update(map(_memory_of, written))
            expect(
                known.issuperset(map(_memory_of, step.operands)),
                step,
                "reads a tensor that comes after it",
            )
            expect(getattr(step, "label", None) in labels, step, "goes to no label")
            for tensor in written:
                self._verify_tensor(tensor)
                known.add(_memory_of(tensor))

    def _verify_tensor(self, tensor: Tensor) -> None:
        if tensor.constant:
            expect(all(each.constant for each in tensor.operands), tensor, "is not constant")
        if isinstance(tensor.definition, Assembly):
            expect(
                {tensor.dtype}.issuperset(t.dtype for t in tensor.operands), tensor, "mixes types"
            )
        formula = tensor.looped
        if formula is None or (tensor, formula) in self._sound:
            return
        expect(len(formula.index) == tensor.rank, tensor, "is written with the wrong rank")
        expect(formula.body.dtype == tensor.dtype, tensor, f"is given {formula.body.dtype}")
        used = {a for each in (formula.body, *formula.index) for a in free(each)}
        unbound = [axis for axis in used - set(formula.axes) if isinstance(axis, Axis)]
        expect(not unbound, tensor, f"has no loop over {unbound}")
        for part in walk(formula.body, *formula.index):
            _verify_part(tensor, part)
        if isinstance(formula, Contraction):
            _verify_contraction(tensor, formula)
        self._sound.add((tensor, formula))


def _memory_of(tensor: Tensor) -> Tensor | Buffer:
    """Once it is laid out, a tensor may be written by others that stand for its parts."""
    return tensor.place.buffer if tensor.place else tensor


def _verify_part(tensor: Tensor, part: Term) -> None:
    if isinstance(part, Load):
        matches = (part.dtype, len(part.indices)) == (part.tensor.dtype, part.tensor.rank)
        expect(matches, tensor, "reads with the wrong type or rank")
    elif isinstance(part, Apply) and part.primitive in _OF_ONE_TYPE:
        types = {each.dtype for each in part.arguments}
        expect(len(types) == 1, tensor, f"mixes types in {part.primitive.name}")


def _verify_contraction(tensor: Tensor, node: Contraction) -> None:
    named = Counter((*node.batch, *node.m, *([node.n] if node.n else ())))
    expect(named == Counter(node.axes), tensor, "must name each of its axes once")
    expect(len(node.reductions) == 1, tensor, "must have one reduction")
    expect(node.right.free.isdisjoint(node.m), tensor, "has a right operand that varies along m")
    expect(node.n not in node.left.free, tensor, "has a left operand that varies along n")
