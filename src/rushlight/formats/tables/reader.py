"""Reads declared tables out of a FlatBuffer that may be damaged."""

import struct
from collections.abc import Callable
from typing import Any

from rushlight.errors import FormatError
from rushlight.formats.tables.declaration import Field, Kind, fields_of

Getter = Callable[[int], Any]  # from a table's position to the value of one of its fields

_signed = struct.Struct("<i").unpack_from
_unsigned = struct.Struct("<I").unpack_from


def read_root[T](table: type[T], data: memoryview, name: str) -> T:
    """Parse `data`, whose root is a `table`. Errors call it `name`."""
    reader = _Reader(data, name)
    reader.claim(0, 4)
    try:
        return reader.table(table, _unsigned(data, 0)[0])
    finally:
        reader.layouts.clear()  # They refer back to the reader, which would keep the file open.


class _Reader:
    def __init__(self, data: memoryview, name: str) -> None:
        self.data = data
        self.name = name
        self.size = len(data)
        # A sound file's bytes are visited about once. Offsets that share a target could
        # otherwise unfold a small file into billions of objects.
        self.allowance = 4 * self.size + 4096
        # Tables share a few vtables, so each is decoded once: into an extent and getters.
        self.layouts: dict[tuple[type, int], tuple[int, list[Getter]]] = {}

    def damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self.name} is damaged: {cause}")

    def claim(self, position: int, size: int) -> None:
        """Check bytes that are about to be read."""
        if position + size > self.size:
            raise FormatError(
                f"{self.name} is truncated or damaged: its tables need at least "
                f"{position + size:,} bytes, found {self.size:,}"
            )
        self.allowance -= size
        if self.allowance < 0:
            raise self.damaged("its tables refer to the same bytes over and over")

    def table[T](self, table: type[T], position: int) -> T:
        self.claim(position, 4)
        key = table, position - _signed(self.data, position)[0]
        extent, getters = self.layouts.get(key) or self.layout(*key)
        self.claim(position + 4, extent - 4)
        return table(*[get(position) for get in getters])

    def layout(self, table: type, vtable: int) -> tuple[int, list[Getter]]:
        if vtable < 0:
            raise self.damaged(f"a {table.__name__} table points before the start of the file")
        self.claim(vtable, 2)
        (length,) = struct.unpack_from("<H", self.data, vtable)
        if length < 4 or length % 2:
            raise self.damaged(f"a {table.__name__} table has a vtable of {length} bytes")
        self.claim(vtable, length)
        offsets = dict(enumerate(struct.unpack_from(f"<{length // 2 - 2}H", self.data, vtable + 4)))
        extent, getters = 4, []
        for field in fields_of(table):
            label = f"{table.__name__}.{field.name}"
            offset = offsets.get(field.slot, 0)
            if field.kind is Kind.NUMBER:
                extent = max(extent, offset + struct.calcsize(field.code) if offset else 0)
                getters.append(self.number(field, label, offset))
            elif field.kind is Kind.UNION:
                table_offset = offsets.get(field.slot + 1, 0)
                extent = max(extent, offset + 1, table_offset + 4)
                getters.append(self.union(field, label, offset, table_offset))
            else:
                extent = max(extent, offset + 4)
                getters.append(self.reference(field, label, offset))
        self.layouts[table, vtable] = extent, getters
        return extent, getters

    def number(self, field: Field, label: str, offset: int) -> Getter:
        if not offset:
            default = _empty(field)
            return lambda _: default
        data, unpack = self.data, struct.Struct("<" + field.code).unpack_from
        if field.target is None:
            return lambda position: unpack(data, position + offset)[0]
        members = {member.value: member for member in field.target}

        def get_member(position: int) -> Any:
            (number,) = unpack(data, position + offset)
            if number not in members:
                raise self.unknown(label, number)
            return members[number]

        return get_member

    def union(self, field: Field, label: str, tag_offset: int, offset: int) -> Getter:
        data, members = self.data, dict(enumerate(field.target, start=1))

        def get_member(position: int) -> Any:
            tag = data[position + tag_offset] if tag_offset and offset else 0
            if tag in members:
                position += offset
                return self.table(members[tag], position + _unsigned(data, position)[0])
            if tag:
                raise self.unknown(label, tag)
            if not field.optional:
                raise self.damaged(f"{label} is missing")
            return None

        return get_member

    def unknown(self, label: str, number: int) -> FormatError:
        return FormatError(
            f"{self.name} is damaged or needs a newer Rushlight: {label} has the unknown "
            f"type {number}"
        )

    def reference(self, field: Field, label: str, offset: int) -> Getter:
        if not offset:
            return (lambda _: None) if field.optional else (lambda _: _empty(field))
        data = self.data
        if field.kind is Kind.TABLE:
            return lambda position: self.table(
                field.target, position + offset + _unsigned(data, position + offset)[0]
            )
        item_size, decode = struct.calcsize(field.code or "I"), self.items(field, label)

        def get_vector(position: int) -> Any:
            position += offset + _unsigned(data, position + offset)[0]
            self.claim(position, 4)
            (length,) = _unsigned(data, position)
            self.claim(position + 4, length * item_size)
            return decode(position + 4, length)

        return get_vector

    def items(self, field: Field, label: str) -> Callable[[int, int], Any]:
        """The function from a vector's start and length to its value."""
        data = self.data

        def numbers(start: int, length: int) -> list[Any]:
            return list(struct.unpack_from(f"<{length}{field.code}", data, start))

        def tables(start: int, length: int) -> list[Any]:
            positions = range(start, start + 4 * length, 4)
            return [self.table(field.target, at + _unsigned(data, at)[0]) for at in positions]

        def string(start: int, length: int) -> str:
            try:
                return str(data[start : start + length], "utf-8")
            except UnicodeDecodeError:
                raise self.damaged(f"{label} is not UTF-8 text") from None

        decoders: dict[Kind, Callable[[int, int], Any]] = {
            Kind.NUMBERS: numbers,
            Kind.TABLES: tables,
            Kind.STRING: string,
            Kind.BYTES: lambda start, length: bytes(data[start : start + length]),
            Kind.BLOB: lambda start, length: data[start : start + length],
        }
        return decoders[field.kind]


def _empty(field: Field) -> Any:
    """The value of a field that the file leaves out."""
    if field.optional:
        return None
    match field.kind:
        case Kind.NUMBER:
            convert = field.target or {"?": bool, "f": float, "d": float}.get(field.code, int)
            return convert(field.default)
        case Kind.TABLE:
            return field.target(*map(_empty, fields_of(field.target)))
        case Kind.STRING:
            return ""
        case Kind.BYTES | Kind.BLOB:
            return b""
        case _:
            return []
