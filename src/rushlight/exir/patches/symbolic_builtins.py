"""`int`, `float`, `len` and `math`, as they would be if Python let them return a symbolic size."""

import builtins
import linecache
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import torch

_SYMBOLIC = torch.SymInt, torch.SymFloat


def _converter(plain: type, convert: Callable[[Any], Any], symbolic: type) -> type:
    """A class, since the name also stands in `isinstance` and in annotations."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and isinstance(args[0], _SYMBOLIC):
                return convert(args[0])
            return plain(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, plain | symbolic)

        def __eq__(cls, other: Any) -> bool:
            return other is cls or other is plain

        def __hash__(cls) -> int:
            return hash(plain)

    # NumPy reads the attribute where the name stands for a type, as in `dtype=float`.
    return StandIn(plain.__name__, (plain,), {"dtype": np.dtype(plain)})


def length(sized: Any) -> Any:
    return sized.shape[0] if torch.is_tensor(sized) and sized.dim() else len(sized)


def _function(name: str) -> Callable[..., Any]:
    plain, traceable = getattr(math, name), getattr(torch, f"_sym_{name}", None)

    def function(x: Any, *base: Any) -> Any:
        if not any(isinstance(each, _SYMBOLIC) for each in (x, *base)):
            return plain(x, *base)
        if base:
            return function(x) / function(*base)
        if traceable:
            return traceable(x)
        return getattr(torch, name)(torch.scalar_tensor(x, dtype=torch.float64)).item()

    return function


_NAMES = "sqrt log log2 log10 log1p exp sin cos tan sinh cosh tanh asin acos atan"
_MATH = {name: _function(name) for name in _NAMES.split()}
_BUILTINS = {
    "int": _converter(int, torch.sym_int, torch.SymInt),
    "float": _converter(float, torch.sym_float, torch.SymFloat),
    "len": length,
}
# NumPy's functions call the method of their name on an object that they do not know.
METHODS = {"__divmod__": lambda a, b: (a // b, a % b), **_MATH}
_BY_IDENTITY = {
    id(math): SimpleNamespace(**{**vars(math), **_MATH, "pow": builtins.pow}),
    **{id(getattr(math, name)): function for name, function in _MATH.items()},
}


@dataclass(frozen=True, eq=False)
class Shadow:
    """A global name of one of the model's modules. PyTorch's own code needs the real thing."""

    namespace: dict[str, Any]
    name: str
    stand_in: Any

    def __eq__(self, other: object) -> bool:
        is_same_name = isinstance(other, Shadow) and self.name == other.name
        return is_same_name and self.namespace is other.namespace  # type: ignore[attr-defined]


def shadows_for(frame: FrameType) -> Iterator[Shadow]:
    """For the names that a line calls. No stand-in is perfect, so no others are touched."""
    namespace, line = frame.f_globals, linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    for name in re.findall(r"(\w+)[(.]", line) if line else frame.f_code.co_names:
        if name in _BUILTINS and name not in namespace:
            yield Shadow(namespace, name, _BUILTINS[name])
        elif id(namespace.get(name)) in _BY_IDENTITY:
            yield Shadow(namespace, name, _BY_IDENTITY[id(namespace[name])])


@contextmanager
def shadowed(shadows: Iterable[Shadow]) -> Iterator[None]:
    with ExitStack() as stack:
        for each in shadows:
            if each.name in each.namespace:
                stack.callback(each.namespace.__setitem__, each.name, each.namespace[each.name])
            else:
                stack.callback(each.namespace.pop, each.name)
            each.namespace[each.name] = each.stand_in
        yield
