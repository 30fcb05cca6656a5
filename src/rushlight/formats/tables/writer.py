"""Writes declared tables as a FlatBuffer."""

import struct
from typing import Any

import flatbuffers

from rushlight.errors import FormatError
from rushlight.formats.tables.declaration import Field, Kind, fields_of


def write_root(root: Any, identifier: bytes, blob_alignment: int = 16) -> bytearray:
    """The FlatBuffer of `root`. Only fields that are None, or numbers at default, are left out."""
    writer = _Writer(blob_alignment)
    try:
        writer.builder.Finish(writer.table(root), identifier)
    except flatbuffers.builder.BuilderSizeError:
        raise FormatError("cannot write over 2 GB of tables: store the data in segments") from None
    return writer.builder.Output()


class _Writer:
    def __init__(self, blob_alignment: int) -> None:
        self.builder = flatbuffers.Builder()
        self.blob_alignment = blob_alignment

    def table(self, table: Any) -> int:
        builder, fields = self.builder, fields_of(table.__class__)
        numbers: list[tuple[int, bytes]] = []
        references: list[tuple[int, int]] = []
        # A table's children must be finished before it is started.
        for field in fields:
            value = getattr(table, field.name)
            if value is None and field.optional:
                continue
            try:
                if field.kind is Kind.NUMBER:
                    # Compared as bytes, which checks the range and tells -0.0 from 0.0.
                    packed = struct.pack("<" + field.code, value)
                    if packed != struct.pack("<" + field.code, field.default):
                        numbers.append((field.slot, packed))
                elif field.kind is Kind.UNION:
                    numbers.append((field.slot, bytes([field.target.index(type(value)) + 1])))
                    references.append((field.slot + 1, self.table(value)))
                else:
                    references.append((field.slot, self.child(field, value)))
            except (struct.error, TypeError, ValueError) as error:
                raise FormatError(
                    f"cannot write {value!r:.80} as {type(table).__name__}.{field.name}: {error}"
                ) from None
        builder.StartObject(max((field.slot + 2 for field in fields), default=0))
        for slot, reference in references:
            builder.PrependUOffsetTRelativeSlot(slot, reference, 0)
        for slot, packed in numbers:
            builder.Prep(len(packed), 0)
            self.place(memoryview(packed))
            builder.Slot(slot)
        return builder.EndObject()

    def child(self, field: Field, value: Any) -> int:
        match field.kind:
            case Kind.STRING:
                return self.builder.CreateString(value)
            case Kind.TABLE:
                return self.table(value)
            case Kind.TABLES:
                tables = [self.table(item) for item in value]
                self.builder.StartVector(4, len(tables), 4)
                for table in reversed(tables):
                    self.builder.PrependUOffsetTRelative(table)
                return self.builder.EndVector()
            case Kind.NUMBERS:
                packed = struct.pack(f"<{len(value)}{field.code}", *value)
                item_size = struct.calcsize(field.code)
                return self.vector(memoryview(packed), item_size, item_size)
            case Kind.BLOB:
                return self.vector(memoryview(value), 1, self.blob_alignment)
            case _:
                return self.vector(memoryview(value), 1, 1)

    def vector(self, items: memoryview, item_size: int, alignment: int) -> int:
        self.builder.StartVector(item_size, items.nbytes // item_size, alignment)
        self.place(items)
        return self.builder.EndVector()

    def place(self, data: memoryview) -> None:
        """Prepend bytes that the builder has made room for."""
        builder = self.builder
        builder.head -= data.nbytes
        builder.Bytes[builder.head : builder.head + data.nbytes] = data
