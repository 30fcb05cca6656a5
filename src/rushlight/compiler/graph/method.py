"""A method as a list of steps: tensors to compute, and the effects between them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from rushlight.compiler.artifact import Callback, Problem, Signature, Slot, Source, State
from rushlight.compiler.dtypes import DType, working_type
from rushlight.compiler.graph.expression import Expr, Load, Reduce, as_expr, cast
from rushlight.compiler.graph.index import Axis, Index, Symbol, prod, upper
from rushlight.compiler.graph.primitives import Primitive
from rushlight.compiler.graph.term import Term, find, rewrite, substitute

type Shape = tuple[Index, ...]


def spliced(axes: Sequence[Axis], old: Axis, new: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple(each for axis in axes for each in (new if axis is old else [axis]))


def _loaded(*roots: object) -> tuple[Tensor, ...]:
    return tuple({load.tensor: None for load in find(Load, *roots)})


@dataclass(frozen=True)
class Formula:
    """`result[index] = body` at every point of `axes`, which are listed outermost first."""

    axes: tuple[Axis, ...]
    index: tuple[Index, ...]
    body: Expr

    @cached_property
    def loads(self) -> list[Load]:
        return find(Load, self.body, *self.index)

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple({load.tensor: None for load in self.loads})

    @cached_property
    def reductions(self) -> list[Reduce]:
        """The outermost ones."""
        return find(Reduce, self.body, stop=Reduce)

    def map(self, change: Callable[[Any], Any]) -> Self:
        return replace(self, index=tuple(map(change, self.index)), body=change(self.body))

    def with_axis(self, old: Axis, *new: Axis) -> Self:
        """With other loops in the place of one."""
        return replace(self, axes=spliced(self.axes, old, new))

    def __str__(self) -> str:
        return f"{list(self.index)} = {self.body}"


@dataclass(frozen=True)
class Update:
    """`base`, with the formula's elements written over it in order, or combined into it."""

    base: Tensor
    formula: Formula
    combine: Primitive | None

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (self.base, *self.formula.operands)

    def __str__(self) -> str:
        return f"{self.base.name} with {self.formula}"


@dataclass(frozen=True)
class Assembly:
    """Pieces that tile the result. Each is computed in place, so assembling takes no time."""

    operands: tuple[Tensor, ...]
    corners: tuple[Shape, ...]

    @property
    def main_piece(self) -> Tensor:
        """The largest. Fills, such as padding, read nothing and come last."""
        return max(self.operands, key=lambda piece: (bool(piece.operands), upper(piece.count)))

    def __str__(self) -> str:
        return f"in place: {', '.join(piece.name for piece in self.operands)}"


@dataclass(frozen=True)
class Routine:
    """A serial algorithm in the kernel language, run on each row of row-major operands."""

    function: Callable[..., None]
    operands: tuple[Tensor, ...]
    arguments: tuple[Any, ...]
    sweeps: int = 1
    """Roughly how often it visits each element, at most."""

    def __str__(self) -> str:
        return f"{self.function.__name__}({', '.join(each.name for each in self.operands)})"


@dataclass(frozen=True)
class Stored:
    """A constant, row-major in a file."""

    source: Source
    operands = ()

    def __str__(self) -> str:
        return f"stored at {self.source.key or self.source.offset}"


@dataclass(frozen=True)
class Given:
    """Row-major elements that no formula defines: an input, a variable or a callback's result."""

    mutable: bool = False
    operands = ()


@dataclass(eq=False)
class Buffer:
    """Bytes at `offset` from the address in a slot of the context."""

    slot: int
    size: int = 0
    offset: int = 0

    def __repr__(self) -> str:
        area = Slot(self.slot).name.lower() if self.slot < Slot.FIRST_FREE else f"slot{self.slot}"
        return f"{area}[{self.offset}:{self.offset + self.size}]" if self.size else area


class Place(NamedTuple):
    buffer: Buffer
    offset: Index
    strides: Shape


class Packing(NamedTuple):
    """`packed` reads from packed weights what `plain` reads from the stored ones."""

    plain: Expr
    packed: Expr
    column: Axis
    depth: tuple[Axis, ...]


type Definition = Formula | Update | Assembly | Routine | Stored | Given


@dataclass(eq=False, repr=False)
class Tensor:
    shape: Shape
    dtype: DType
    definition: Definition
    private: bool = False
    """It exists for one user, which needs it in memory. No pass may absorb it."""
    row_major: bool = False
    """Its layout is not the compiler's to choose."""
    constant: bool = False
    """It is computed once, at load."""
    origin: str = ""
    name: str = "?"
    place: Place | None = None
    packing: Packing | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Index:
        return prod(self.shape)

    @property
    def most_bytes(self) -> int:
        return upper(prod(max(upper(size), 0) for size in self.shape)) * self.dtype.itemsize

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self.definition.operands

    @property
    def formula(self) -> Formula | None:
        return self.definition if isinstance(self.definition, Formula) else None

    @property
    def looped(self) -> Formula | None:
        """The formula that defines the tensor, or that updates it."""
        return self.definition.formula if isinstance(self.definition, Update) else self.formula

    def __getitem__(self, indices: Index | Sequence[Index]) -> Expr:
        """One element, in the working type. A dimension of size 1 broadcasts."""
        given = indices if isinstance(indices, Sequence) else (indices,)
        within = (0 if size == 1 else i for i, size in zip(given, self.shape, strict=True))
        return cast(Load(self.dtype, self, *within), working_type(self.dtype))

    def inlined(self, indices: Sequence[Index]) -> Expr:
        """The expression for one element of a tensor that is defined element by element."""
        assert self.formula is not None
        pairs = zip(self.formula.index, indices, strict=True)
        return substitute(self.formula.body, {a: i for a, i in pairs if isinstance(a, Axis)})

    def map(self, change: Callable[[Any], Any]) -> None:
        if isinstance(self.definition, Formula):
            self.definition = self.definition.map(change)
        elif isinstance(self.definition, Update):
            self.definition = replace(self.definition, formula=self.definition.formula.map(change))

    def take_name(self, number: object) -> None:
        self.name = f"{'c' if self.constant else 't'}{number}"

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


class Effect:
    """A step that is not a tensor."""

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return ()

    @property
    def written(self) -> tuple[Tensor, ...]:
        return ()

    def map(self, change: Callable[[Any], Any]) -> None:
        """Change the expressions that the step evaluates."""

    def take_name(self, number: object) -> None:
        """Name anything that other steps refer to, for printing."""


@dataclass(eq=False)
class Evaluation(Effect):
    """An effect that depends on one scalar."""

    value: Expr

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return _loaded(self.value)

    def map(self, change: Callable[[Any], Any]) -> None:
        self.value = change(self.value)


@dataclass(eq=False)
class Guard(Evaluation):
    """Fail unless the value is true."""

    problem: Problem
    details: Shape = ()

    def __str__(self) -> str:
        return f"fail unless {self.value}  # {'?'.join(self.problem.text)}"


@dataclass(eq=False)
class Assign(Evaluation):
    symbol: Symbol


@dataclass(eq=False)
class Transfer(Effect):
    """An effect that hands private tensors to the outside."""

    tensors: tuple[Tensor, ...]

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self.tensors


@dataclass(eq=False)
class Store(Transfer):
    """Overwrite variables, or a part of each from its corner on, all at once."""

    variables: tuple[Tensor, ...]
    corners: tuple[Shape, ...]

    @property
    def main_piece(self) -> Tensor:
        """The largest. Fills, such as padding, read nothing and come last."""
        return max(self.operands, key=lambda piece: (bool(piece.operands), upper(piece.count)))

    @property
    def written(self) -> tuple[Tensor, ...]:
        return self.variables


@dataclass(eq=False)
class Label(Effect):
    """A place to jump to."""

    name: str = "?"

    def take_name(self, number: object) -> None:
        self.name = f"l{number}"


@dataclass(eq=False)
class Jump(Evaluation):
    """Go to the label unless the value is true."""

    label: Label

    def __str__(self) -> str:
        return f"go to {self.label.name} unless {self.value}"


@dataclass(eq=False)
class Rescue(Effect):
    """From here on, a failure goes to the label, and the next `Return` reports it."""

    label: Label


@dataclass(eq=False)
class Call(Transfer):
    """Run a delegate or a custom operator."""

    results: tuple[Tensor, ...]
    callback: Callback

    @property
    def written(self) -> tuple[Tensor, ...]:
        return self.results


@dataclass(eq=False)
class Return(Transfer):
    """The method's results, which lie in the caller's buffers."""


type Step = Tensor | Effect


@dataclass(eq=False)
class Method:
    name: str
    steps: list[Step]
    slots: int
    """The words of the context that are taken."""
    signature: Signature = field(default_factory=Signature)
    states: list[State] = field(default_factory=list)

    @property
    def tensors(self) -> list[Tensor]:
        return [step for step in self.steps if isinstance(step, Tensor)]

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def tidy(self) -> None:
        """List each new tensor before its first user, and drop those that no effect needs."""
        needed = set(needed_by(step for step in self.steps if isinstance(step, Effect)))
        self.steps = list(needed_by(step for step in self.steps if step in needed))

    def regions(self) -> dict[Step, int]:
        """Work may move freely among steps with one number: nothing changes between them."""
        numbers, number = {}, 0
        for step in self.steps:
            numbers[step] = number
            number += isinstance(step, Store | Label | Jump)
        return numbers

    def loops(self) -> list[tuple[int, int]]:
        """The positions of each jump back and of its label, the label's first."""
        labels = {step: at for at, step in enumerate(self.steps) if isinstance(step, Label)}
        jumps = ((at, step) for at, step in enumerate(self.steps) if isinstance(step, Jump))
        return [(labels[jump.label], at) for at, jump in jumps if labels[jump.label] < at]

    def name_steps(self) -> None:
        for number, step in enumerate(self.steps):
            step.take_name(number)

    def __str__(self) -> str:
        self.name_steps()
        lines = (
            f"{step} {step.definition}  # {step.origin}" if isinstance(step, Tensor) else step
            for step in self.steps
        )
        return "\n  ".join([f"{self.name}:", *map(str, lines)])


def needed_by(roots: Iterable[Step], known: set[Step] | None = None) -> Iterator[Step]:
    """The roots in order, each after the tensors it needs, without those already `known`."""
    known = set() if known is None else known
    for root in roots:
        pending: list[tuple[Step, bool]] = [(root, False)]
        while pending:
            step, ready = pending.pop()
            if ready:
                yield step
            elif step not in known:
                known.add(step)
                pending.append((step, True))
                pending.extend((operand, False) for operand in reversed(step.operands))


def axes_for(shape: Sequence[Index]) -> tuple[Index, ...]:
    """An index for each dimension. The names are canonical, so equal formulas compare equal."""
    return tuple(0 if size == 1 else Axis(f"i{dim}", size) for dim, size in enumerate(shape))


def formula_over(
    extents: Sequence[Index], dtype: DType, point: Callable[..., tuple[Sequence[Index], Any]]
) -> Formula:
    """`point(*indices)` gives the index to write, and its value."""
    indices = axes_for(extents)
    index, body = point(*indices)
    axes = tuple(each for each in indices if isinstance(each, Axis))
    return Formula(axes, tuple(index), as_expr(body, dtype))


def compute(shape: Sequence[Index], dtype: DType, element: Callable[..., Any]) -> Tensor:
    """The tensor whose element at each index is `element(*indices)`, converted to `dtype`."""
    value = (lambda *i: 0) if 0 in shape else element
    return Tensor(tuple(shape), dtype, formula_over(shape, dtype, lambda *i: (i, value(*i))))


def private(tensor: Tensor, row_major: bool = False) -> Tensor:
    """A copy for one user. Fusion or layout removes the copying wherever it can."""
    copy = compute(tensor.shape, tensor.dtype, lambda *i: tensor[i])
    copy.private, copy.row_major = True, row_major
    return copy


def users_of(steps: Iterable[Step]) -> dict[Tensor, set[Step]]:
    users = defaultdict(set)
    for step in steps:
        for operand in step.operands:
            users[operand].add(step)
    return users


def redirected[T](term: T, replacements: Mapping[Tensor, Tensor]) -> T:
    """The term, reading other tensors at the same indices."""

    def redirect(part: Term) -> Load | None:
        if isinstance(part, Load) and part.tensor in replacements:
            return Load(part.dtype, replacements[part.tensor], *part.indices)
        return None

    return rewrite(term, redirect)


def buffer_of(tensor: Tensor) -> Buffer:
    assert tensor.place is not None
    return tensor.place.buffer


def stored_sources(method: Method) -> dict[int, Source]:
    """What it reads from files, by the slot for each address."""
    return {
        buffer_of(tensor).slot: tensor.definition.source
        for tensor in method.tensors
        if isinstance(tensor.definition, Stored)
    }
