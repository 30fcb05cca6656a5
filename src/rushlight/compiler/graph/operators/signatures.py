"""Holds a file's arguments to an operator's annotations, so that no operator checks types."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from types import NoneType
from typing import Annotated, Any, NamedTuple, TypeAliasType, Union, get_args, get_origin

from rushlight.compiler.graph.expression import Expr
from rushlight.compiler.graph.index import Symbolic
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.operators.conditions import Refusal, require

# Beyond any size, stride or padding, and small enough to compute with.
_WIDEST = 1 << 32


class Kind(NamedTuple):
    accepts: Callable[[Any], bool]
    name: str


_FIXED_INTEGER = "a fixed integer within 2**32"
_KINDS: dict[object, Kind] = {
    Tensor: Kind(lambda value: isinstance(value, Tensor), "a tensor"),
    Symbolic: Kind(lambda value: isinstance(value, Symbolic), "a size"),
    Expr: Kind(lambda value: isinstance(value, Expr | complex), "a computed number"),
    float: Kind(lambda value: isinstance(value, int | float), "a fixed number"),
    int: Kind(lambda value: type(value) is int and abs(value) <= _WIDEST, _FIXED_INTEGER),
    bool: Kind(lambda value: isinstance(value, int) and value in (0, 1), "a fixed bool"),
    str: Kind(lambda value: isinstance(value, str), "a string"),
    NoneType: Kind(lambda value: value is None, "None"),
    object: Kind(lambda value: True, "anything"),  # for an argument that is ignored
}


def _kind(hint: Any) -> Kind:
    if isinstance(hint, TypeAliasType):
        return _kind(hint.__value__)
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:  # `Int64`
        return Kind(lambda value: type(value) is int, "an integer")
    if origin is Union:
        kinds = [_kind(part) for part in parts]
        name = " or ".join(kind.name for kind in kinds)
        return Kind(lambda value: any(kind.accepts(value) for kind in kinds), name)
    if origin in (list, Sequence):
        accepts, name = _kind(parts[0])
        return Kind(
            lambda value: isinstance(value, list) and all(map(accepts, value)),
            f"a list, each {name}",
        )
    return _KINDS[hint]


@cache
def parameters_of(function: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, Kind]]:
    """It fails on an operator that does not say what each positional parameter takes."""
    signature = inspect.signature(function)
    positional = (p for p in signature.parameters.values() if p.kind != p.KEYWORD_ONLY)
    return signature, {each.name: _kind(each.annotation) for each in positional}


def check_arguments(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
) -> None:
    signature, kinds = parameters_of(function)
    try:
        signature.bind(*arguments, **keywords)
    except TypeError:
        raise Refusal(f"it cannot take {len(arguments)} arguments") from None
    names = list(kinds)
    for position, value in enumerate(arguments):
        name = names[min(position, len(names) - 1)]  # the last may take several
        if not kinds[name].accepts(value):
            raise Refusal(
                f"argument {position} ({name}) must be {kinds[name].name}, not {_described(value)}"
            )


def check_lengths(arguments: Sequence[Any], longest: int) -> None:
    """A list of numbers has an item or two for each axis, or one for each result."""
    for value in arguments:
        if isinstance(value, list) and len(value) > longest:
            numbers = sum(not isinstance(item, Tensor) for item in value)
            require(numbers <= longest, f"a list of {numbers:,} numbers is too long")


def _described(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_described, value[:8]))}{', ...' * (len(value) > 8)}]"
    if isinstance(value, Tensor | Expr | Symbolic):
        return "a tensor" if isinstance(value, Tensor) else "a number that varies"
    return f"{value!r:.80}"
