"""Refusing an argument of the wrong type where it arrives, by name."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from rushlight.errors import InputError


def wrong_type(value: object, name: str, wanted: str) -> InputError:
    kind = value if isinstance(value, type) else type(value)
    # With its module, since ExecuTorch has classes of the same names.
    found = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
    return InputError(f"{name} must be {wanted}, not {'the class ' * (kind is value)}{found}")


def require_type(value: object, kind: Any, name: str, wanted: str) -> None:
    if not isinstance(value, kind):
        raise wrong_type(value, name, wanted)


def list_of(values: Any, kind: Any, name: str, wanted: str) -> list[Any]:
    """The items of a collection, each of which must be `wanted`."""
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | bytearray):
        raise wrong_type(values, name, "a list")
    items = list(values)
    for index, item in enumerate(items):
        require_type(item, kind, f"{name}[{index}]", wanted)
    return items


def member_of[Member: IntEnum](kind: type[Member], value: Any, name: str) -> Member:
    try:
        return kind(value)
    except ValueError:
        raise InputError(f"{name} must be a {kind.__name__}, not {value!r:.80}") from None
