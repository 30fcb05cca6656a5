"""`int`, `float`, `len` and `math`, as they would be if Python let them return a symbolic size."""

import builtins
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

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

    return StandIn(plain.__name__, (plain,), {})


def _length(sized: Any) -> Any:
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
    "len": _length,
}
_BY_IDENTITY = {
    id(math): SimpleNamespace(**{**vars(math), **_MATH, "pow": builtins.pow}),
    **{id(getattr(math, name)): function for name, function in _MATH.items()},
}


@contextmanager
def keeping_sizes_symbolic(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Shadow the names in those modules alone. PyTorch's own code needs the real ones."""
    changes = []
    for namespace in namespaces:
        imported = {name: value for name, value in namespace.items() if id(value) in _BY_IDENTITY}
        added = _BUILTINS.keys() - namespace.keys()
        changes.append((namespace, imported, added))
        namespace.update({name: _BY_IDENTITY[id(value)] for name, value in imported.items()})
        namespace.update({name: _BUILTINS[name] for name in added})
    try:
        with mock.patch.object(
            torch.SymInt, "__divmod__", lambda a, b: (a // b, a % b), create=True
        ):
            yield
    finally:
        for namespace, imported, added in changes:
            namespace.update(imported)
            for name in added:
                del namespace[name]
