"""How a dataclass's annotations describe a FlatBuffers table.

    Int32, UInt8, ..., bool    a number; its default is the dataclass's, else zero
    an IntEnum                 a byte, or as in Annotated[TheEnum, Width("h")]
    str, bytes                 a string, a [ubyte]
    Blob                       an aligned [ubyte], read as a view of the file
    list[T]                    a vector of numbers or tables
    a dataclass                a table
    A | B | C                  a union, tagged 1, 2, 3; it takes two slots
    T | None                   None when absent; any other absent field reads as empty

Fields take the free slots in order, unless marked as in Annotated[T, Slot(7)].
"""

import dataclasses
from enum import Enum, IntEnum, auto
from functools import cache
from itertools import count
from types import NoneType
from typing import (
    Annotated,
    Any,
    NamedTuple,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)


@dataclasses.dataclass(frozen=True)
class Width:
    """A number's stored type, as a `struct` format character."""

    code: str


@dataclasses.dataclass(frozen=True)
class Slot:
    index: int


class Kind(Enum):
    NUMBER = auto()
    STRING = auto()
    BYTES = auto()
    BLOB = auto()
    NUMBERS = auto()
    TABLE = auto()
    TABLES = auto()
    UNION = auto()


Int8 = Annotated[int, Width("b")]
UInt8 = Annotated[int, Width("B")]
Int32 = Annotated[int, Width("i")]
UInt32 = Annotated[int, Width("I")]
Int64 = Annotated[int, Width("q")]
UInt64 = Annotated[int, Width("Q")]
Float32 = Annotated[float, Width("f")]
Float64 = Annotated[float, Width("d")]
Blob = Annotated[bytes | memoryview, Kind.BLOB]


class Field(NamedTuple):
    name: str
    slot: int  # a union's tag is here, and its table in the next
    optional: bool
    default: Any
    kind: Kind
    code: str = ""  # of a number, or of a vector's numbers
    target: Any = None  # the enum, the table's class, or the union's classes


@cache
def fields_of(table: type) -> tuple[Field, ...]:
    hints = get_type_hints(table, include_extras=True)
    declared = [(field, *_unwrap(hints[field.name])) for field in dataclasses.fields(table)]
    pinned = {
        field.name: mark.index
        for field, _, marks in declared
        for mark in marks
        if isinstance(mark, Slot)
    }
    free_slots = (slot for slot in count() if slot not in pinned.values())
    fields = []
    for field, types, marks in declared:
        slot = pinned[field.name] if field.name in pinned else next(free_slots)
        default = 0 if field.default is dataclasses.MISSING else field.default
        storage = _storage([choice for choice in types if choice is not NoneType], marks)
        fields.append(Field(field.name, slot, NoneType in types, default, *storage))
        if fields[-1].kind is Kind.UNION:
            next(free_slots)
    return tuple(fields)


def _unwrap(hint: Any) -> tuple[list[Any], list[Any]]:
    """The types that an annotation allows, and its marks."""
    marks: list[Any] = []
    if get_origin(hint) is Annotated:
        hint, *marks = get_args(hint)
    return _choices(hint), marks


def _choices(hint: Any) -> list[Any]:
    if isinstance(hint, TypeAliasType):
        return _choices(hint.__value__)
    is_union = get_origin(hint) is Union
    return [each for part in get_args(hint) for each in _choices(part)] if is_union else [hint]


def _storage(types: list[Any], marks: list[Any]) -> tuple[Kind, str, Any]:
    first = types[0]
    code = next((mark.code for mark in marks if isinstance(mark, Width)), "")
    if Kind.BLOB in marks:
        return Kind.BLOB, "B", None
    if len(types) > 1:
        return Kind.UNION, "", tuple(types)
    if get_origin(first) is list:
        kind, code, target = _storage(*_unwrap(get_args(first)[0]))
        return {Kind.NUMBER: Kind.NUMBERS, Kind.TABLE: Kind.TABLES}[kind], code, target
    if dataclasses.is_dataclass(first):
        return Kind.TABLE, "", first
    if issubclass(first, IntEnum):
        return Kind.NUMBER, code or "b", first
    if code or first is bool:
        return Kind.NUMBER, code or "?", None
    return {str: Kind.STRING, bytes: Kind.BYTES}[first], "B", None
