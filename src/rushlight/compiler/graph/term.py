"""The immutable, interned nodes that indices and expressions are made of."""

import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self
from weakref import WeakValueDictionary

from rushlight.system import on_fork

_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_interning = threading.RLock()
_serials = itertools.count()
# An export or a build may be compiling in another thread, whose lock a child would inherit.
on_fork(after_in_child=lambda: _interning._at_fork_reinit())  # type: ignore[attr-defined]


class Term:
    """Equal terms are one object, so `==` is identity and common subexpressions merge unaided."""

    args: tuple[Any, ...]
    children: tuple[Term, ...]
    free: frozenset[Term]
    """The variables that the term depends on."""
    serial: int
    """Greater than that of every part, so it sorts terms from the leaves up."""

    def __new__(cls, *args: Any) -> Self:
        key = (cls, *args)
        term = _interned.get(key)
        if term is None:
            term = super().__new__(cls)
            term.args = args
            term.serial = next(_serials)
            term.children = term._children()
            term.free = term._free()
            with _interning:
                term = _interned.setdefault(key, term)
        return term

    def _children(self) -> tuple[Term, ...]:
        return tuple(arg for arg in self.args if isinstance(arg, Term))

    def _free(self) -> frozenset[Term]:
        return frozenset().union(*[child.free for child in self.children])

    def rebuild(self, *args: Any) -> Any:
        """This kind of term with other arguments, simplified."""
        return type(self)(*args)

    def map(self, change: Callable[[Any], Any]) -> Any:
        args = [change(arg) if isinstance(arg, Term) else arg for arg in self.args]
        if all(map(operator.is_, args, self.args, strict=True)):
            return self
        return self.rebuild(*args)

    def substituted(self, values: Mapping[Any, Any], visit: Callable[[Any], Any]) -> Any:
        """One step of `substitute`; terms that bind variables override it."""
        return self.map(visit)


class Variable(Term):
    """A leaf that stands for a value."""

    def _children(self) -> tuple[Term, ...]:
        return ()

    def _free(self) -> frozenset[Term]:
        return frozenset((self,))

    def map(self, change: Callable[[Any], Any]) -> Any:
        return self


def free(term: object) -> frozenset[Term]:
    return term.free if isinstance(term, Term) else frozenset()


def substitute[T](term: T, values: Mapping[Any, Any]) -> T:
    """Replace variables, all at once."""
    done = dict(values)
    variables = frozenset(values)

    def visit(part: Term) -> Any:
        if variables.isdisjoint(part.free):
            return part
        if part not in done:
            done[part] = part.substituted(values, visit)
        return done[part]

    return visit(term) if isinstance(term, Term) else term


def rewrite[T](term: T, rule: Callable[[Any], Any]) -> T:
    """Apply `rule` to every part, from the leaves up. It returns None to keep a part."""
    done: dict[Term, Any] = {}

    def visit(part: Term) -> Any:
        if part not in done:
            rebuilt = part.map(visit)
            replacement = rule(rebuilt)
            done[part] = rebuilt if replacement is None else replacement
        return done[part]

    return visit(term) if isinstance(term, Term) else term


def replace[T](term: T, old: Term, new: Term) -> T:
    return rewrite(term, lambda part: new if part is old else None)


def walk(*roots: object, stop: type | tuple[type, ...] = ()) -> Iterator[Term]:
    """Each distinct part, outermost first, without entering those of the type `stop`."""
    seen = set()
    pending = [root for root in reversed(roots) if isinstance(root, Term)]
    while pending:
        part = pending.pop()
        if part not in seen:
            seen.add(part)
            yield part
            if not isinstance(part, stop):
                pending.extend(reversed(part.children))


def find[T](kind: type[T], *roots: object, stop: type | tuple[type, ...] = ()) -> list[T]:
    return [part for part in walk(*roots, stop=stop) if isinstance(part, kind)]
