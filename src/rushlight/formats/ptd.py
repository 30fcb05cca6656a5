"""Reads and writes external data (`.ptd`)."""

import hashlib
import struct
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from rushlight.errors import FormatError
from rushlight.formats import container, schema
from rushlight.formats.container import DATA_IDENTIFIER, SegmentWriter
from rushlight.formats.cord import BytesLike, Cord, byte_view
from rushlight.formats.layout import TensorLayout
from rushlight.formats.named_data import DataEntry, DataPayload, DataSerializer
from rushlight.formats.span import Span
from rushlight.formats.tables.declaration import Int32, Slot, UInt8, UInt32, UInt64
from rushlight.formats.tables.reader import read_root

_MAGIC = b"FH01"
# Magic, header length, bytes inserted, FlatBuffer size, segment base, the segments' size.
_HEADER = struct.Struct("<4sIQQQQ")
_PADDED_HEADER_SIZE = 48
_MARK_SIZE = _PADDED_HEADER_SIZE - _HEADER.size
MARK_KEY = "rushlight.data_mark"
"""Among a program's named data: the mark of the `.ptd` that was saved with it."""


@dataclass
class _NamedData:
    key: str
    segment_index: UInt32
    tensor_layout: TensorLayout | None


@dataclass
class _FlatTensor:
    version: UInt32
    segments: list[schema.DataSegment]
    named_data: list[_NamedData]


@dataclass
class _Tensor06:
    name: str
    scalar_type: schema.ScalarType
    sizes: list[Int32]
    dim_order: list[UInt8]
    segment_index: UInt32
    offset: UInt64


@dataclass
class _FlatTensor06:
    """ExecuTorch 0.6 packed tensors into shared segments, under the same identifier and version."""

    tensors: Annotated[list[_Tensor06], Slot(2)]
    segments: Annotated[list[schema.DataSegment], Slot(3)]
    named_data: Annotated[list[schema.NamedData], Slot(4)]


@dataclass
class _Probe:
    version: UInt32
    segments_of_06: Annotated[list[schema.DataSegment] | None, Slot(3)]


class Entry(NamedTuple):
    span: Span
    layout: TensorLayout | None


class DataFile:
    """The bytes of a `.ptd`, borrowed and fully checked."""

    def __init__(self, data: BytesLike, name: str) -> None:
        self.data = memoryview(byte_view(data)).toreadonly()
        self.name = name
        self.entries = _read_entries(self.data, name)
        for key, (span, layout) in self.entries.items():
            if layout is not None and span.size < layout.nbytes:
                raise FormatError(
                    f"{name} is damaged: {key!r} is {layout}, which needs {layout.nbytes:,} "
                    f"bytes, found {span.size:,}"
                )

    @property
    def mark(self) -> bytes | None:
        """What `marked` put in the header's padding, which other writers leave as zeros."""
        _, length, inserted, *_ = container.read_header(self.data, self.name, _HEADER)
        padding = bytes(self.data[container.HEADER_START + length :][:_MARK_SIZE])
        is_padded = (length, inserted) == (_HEADER.size, _PADDED_HEADER_SIZE)
        return padding if is_padded and any(padding) else None

    def tensor_span(self, key: str, needed: TensorLayout) -> Span:
        """The bytes of a program's external tensor, whose layout must be the stored one.

        Delegates store their tensors as plain bytes, which only need to be enough.
        """
        if key not in self.entries:
            raise FormatError(f"{self.name} has no tensor {key!r}")
        span, layout = self.entries[key]
        if layout != needed and (layout is not None or span.size < needed.nbytes):
            raise FormatError(
                f"{self.name} does not fit the program: {key!r} is "
                f"{layout or f'{span.size:,} bytes'}, and the program needs {needed}"
            )
        return Span(span.offset, needed.nbytes)


def marked(data: Cord) -> tuple[Cord, bytes]:
    """A `.ptd` of ours with a digest of its contents in its header's padding, and that digest."""
    digest = hashlib.sha256()
    for buffer in data.buffers():
        digest.update(buffer)
    mark, start = digest.digest()[:_MARK_SIZE], container.HEADER_START + _HEADER.size
    return data.overwritten(start, mark), mark


def _read_entries(data: memoryview, name: str) -> dict[str, Entry]:
    container.check_identifier(data, name, DATA_IDENTIFIER)
    magic, length, inserted, tables_size, base, size = container.read_header(data, name, _HEADER)
    if magic != _MAGIC or length < _HEADER.size:
        raise FormatError(f"{name} is damaged or needs a newer Rushlight: its header is unknown")
    tables_end = inserted + tables_size
    file_size = max(tables_end, base + size)
    if len(data) < tables_end:
        container.require_size(data, name, file_size)
    tables = data[:tables_end]
    probe = read_root(_Probe, tables, name)
    container.check_version(name, probe.version)
    read = _read_current if probe.segments_of_06 is None else _read_06
    entries = container.by_key(read(tables, base, name), name)
    for key, (span, layout) in entries.items():
        if span.offset < tables_end or span.end > file_size:
            raise FormatError(f"{name} is damaged: {key!r} lies outside its segments")
        if layout is not None:
            _check_layout(layout, key, name)
    lost = [key for key, entry in entries.items() if entry.span.end > len(data)]
    first = min(lost, key=lambda key: entries[key].span.offset, default=None)
    detail = "" if first is None else f"; the first tensor cut off is {first!r}"
    container.require_size(data, name, file_size, detail=detail)
    return entries


def _check_layout(layout: TensorLayout, key: str, name: str) -> None:
    if fault := layout.fault():
        raise FormatError(f"{name} is damaged: {key!r} {fault}")


def _segment(
    segments: list[schema.DataSegment], index: int, base: int, key: str, name: str
) -> Span:
    segment = container.item_at(segments, index, name, f"the segment of {key!r}")
    return Span(base + segment.offset, segment.size)


def _read_current(tables: memoryview, base: int, name: str) -> list[tuple[str, Entry]]:
    root, entries = read_root(_FlatTensor, tables, name), []
    for item in root.named_data:
        span = _segment(root.segments, item.segment_index, base, item.key, name)
        entries.append((item.key, Entry(span, item.tensor_layout)))
    return entries


def _read_06(tables: memoryview, base: int, name: str) -> list[tuple[str, Entry]]:
    root, entries = read_root(_FlatTensor06, tables, name), []
    for tensor in root.tensors:
        layout = TensorLayout(tensor.scalar_type, tensor.sizes, tensor.dim_order)
        _check_layout(layout, tensor.name, name)
        segment = _segment(root.segments, tensor.segment_index, base, tensor.name, name)
        span = Span(segment.offset + tensor.offset, layout.nbytes)
        if span.end > segment.end:
            raise FormatError(f"{name} is damaged: {tensor.name!r} overruns its segment")
        entries.append((tensor.name, Entry(span, layout)))
    for item in root.named_data:
        span = _segment(root.segments, item.segment_index, base, item.key, name)
        entries.append((item.key, Entry(span, None)))
    return entries


@dataclass
class FlatTensorConfig:
    segment_alignment: int = container.SEGMENT_ALIGNMENT


class FlatTensorSerializer(DataSerializer):
    """The `.ptd` format. It moves bytes as given; `DataFile` checks them against their layouts."""

    def __init__(self, config: FlatTensorConfig | None = None) -> None:
        self.config = config or FlatTensorConfig()

    def serialize(self, data: DataPayload) -> Cord:
        from rushlight.formats.tables.writer import (
            write_root,
        )  # readers need no FlatBuffers library

        segments = SegmentWriter(self.config.segment_alignment)
        named_data = [
            _NamedData(key, segment, data.named_data[key].tensor_layout)
            for key, segment in segments.add_payload(data).items()
        ]
        flatbuffer = write_root(_FlatTensor(0, segments.table, named_data), DATA_IDENTIFIER)
        base = segments.base(_PADDED_HEADER_SIZE + len(flatbuffer))
        header = _HEADER.pack(
            _MAGIC, _HEADER.size, _PADDED_HEADER_SIZE, len(flatbuffer), base, len(segments.data)
        )
        return segments.join(flatbuffer, header.ljust(_PADDED_HEADER_SIZE, b"\0"))

    def deserialize(self, blob: Cord) -> DataPayload:
        """The file does not record alignments, so each comes back as 1."""
        data = memoryview(bytes(blob))
        indices: dict[Span, int] = {}
        named_data = {
            key: DataEntry(indices.setdefault(span, len(indices)), 1, layout)
            for key, (span, layout) in _read_entries(data, "the data").items()
        }
        return DataPayload([span.of(data) for span in indices], named_data)
