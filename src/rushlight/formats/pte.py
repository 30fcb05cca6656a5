"""Reads and writes programs (`.pte`)."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np

from rushlight.errors import FormatError, InputError
from rushlight.formats import container, schema
from rushlight.formats.container import PROGRAM_IDENTIFIER, SegmentWriter, check_alignment, item_at
from rushlight.formats.cord import BytesLike, Cord, byte_view
from rushlight.formats.metadata import METADATA_KEY, Metadata
from rushlight.formats.named_data import DataPayload
from rushlight.formats.scalar_types import byte_size
from rushlight.formats.span import Span
from rushlight.formats.tables.declaration import Slot, UInt32
from rushlight.formats.tables.reader import read_root
from rushlight.formats.verification import verify_plan

_MAGIC = b"eh00"
# Magic, header length, end of the FlatBuffer, segment base; from 1.0, the segments' size too.
_SHORT_HEADER = struct.Struct("<4sIQQ")
_HEADER = struct.Struct("<4sIQQQ")
_ALIGNMENT = 16


@dataclass
class _Outline:
    """The part of `schema.Program` that can be read without parsing any method."""

    version: UInt32
    segments: Annotated[list[schema.DataSegment], Slot(4)]
    named_data: Annotated[list[schema.NamedData], Slot(7)]


class ProgramFile:
    """A program's bytes, borrowed. Opening checks headers and sizes; `verify` checks the rest."""

    def __init__(self, data: BytesLike, name: str) -> None:
        self.data = memoryview(byte_view(data)).toreadonly()
        self.name = name
        container.check_identifier(self.data, name, PROGRAM_IDENTIFIER)
        tables_end, base = self._read_header()
        self._tables = self.data[:tables_end]
        self._outline = read_root(_Outline, self._tables, name)
        container.check_version(name, self._outline.version)
        self._segments = [Span(base + item.offset, item.size) for item in self._outline.segments]
        if any(span.size and span.offset < tables_end for span in self._segments):
            raise FormatError(f"{name} is damaged: a segment overlaps its tables")
        container.require_size(self.data, name, max((s.end for s in self._segments), default=0))

    def _read_header(self) -> tuple[int, int]:
        """The end of the FlatBuffer and the segment base."""
        data, name = self.data, self.name
        magic = bytes(data[container.HEADER_START :][:4])
        if magic != _MAGIC:
            if magic[:2] == _MAGIC[:2] and magic[2:].isdigit() and len(magic) == len(_MAGIC):
                raise FormatError(f"{name} needs a newer Rushlight: its header is {magic.decode()}")
            return len(data), 0
        _, length, tables_end, base = container.read_header(data, name, _SHORT_HEADER)
        if length < _SHORT_HEADER.size:
            raise FormatError(f"{name} is damaged: its header claims a length of {length} bytes")
        sized = length >= _HEADER.size
        segments_size = container.read_header(data, name, _HEADER)[-1] if sized else 0
        container.require_size(
            data, name, max(tables_end, base + segments_size), at_least=not sized
        )
        return tables_end, base

    @cached_property
    def program(self) -> schema.Program:
        return read_root(schema.Program, self._tables, self.name)

    @cached_property
    def named_data(self) -> dict[str, Span]:
        spans = (
            (item.key, self._segment(item.segment_index, repr(item.key)))
            for item in self._outline.named_data
        )
        return container.by_key(spans, self.name)

    @cached_property
    def metadata(self) -> Metadata:
        span = self.named_data.get(METADATA_KEY)
        return Metadata() if span is None else Metadata.from_bytes(span.of(self.data), self.name)

    def verify(self, method_name: str | None = None) -> None:
        """Check every index, offset and size of one method, or of all."""
        plans = container.by_key(((p.name, p) for p in self.program.execution_plan), self.name)
        if method_name is not None and method_name not in plans:
            raise InputError(f"{self.name} has no method {method_name!r}; it has {list(plans)}")
        methods = self.metadata.methods
        for name in plans if method_name is None else [method_name]:
            verify_plan(self, plans[name], methods.get(name))

    def tensor_span(self, tensor: schema.Tensor) -> Span | None:
        """The bytes of a constant or of an initial state, if this file holds them."""
        index = tensor.data_buffer_idx
        if index == 0 or tensor.external_key is not None:
            return None
        program = self.program
        if tensor.allocation_info is not None:
            info = tensor.extra_tensor_info or schema.ExtraTensorInfo()
            groups, group = program.mutable_data_segments or [], info.mutable_data_segments_idx
            what = "an initial state"
            room = self._room(item_at(groups, group, self.name, f"{what}'s group"), index, what)
        elif program.constant_segment.offsets:
            room = self._room(program.constant_segment, index, "a constant")
        else:
            buffer = item_at(program.constant_buffer, index, self.name, "an inline constant")
            room = self.span_of(buffer.storage)
        size = byte_size(tensor.scalar_type, tensor.sizes)
        if not 0 <= size <= room.size:
            raise FormatError(
                f"{self.name} is damaged: a stored tensor needs {size:,} bytes, "
                f"found {max(room.size, 0):,}"
            )
        return Span(room.offset, size)

    def delegate_span(self, delegate: schema.BackendDelegate) -> Span:
        index, what = delegate.processed.index, f"the payload for {delegate.id!r}"
        if delegate.processed.location == schema.DataLocation.SEGMENT:
            return self._segment(index, what)
        return self.span_of(
            item_at(self.program.backend_delegate_data, index, self.name, what).data
        )

    def _segment(self, index: int, what: str) -> Span:
        return item_at(self._segments, index, self.name, f"the segment of {what}")

    def _room(self, group: schema.SubsegmentOffsets, index: int, what: str) -> Span:
        """From a tensor's offset to the end of its segment."""
        segment = self._segment(group.segment_index, what)
        offset = item_at(group.offsets, index, self.name, f"the offset of {what}")
        return Span(segment.offset + offset, segment.size - offset)

    def span_of(self, blob: bytes | memoryview) -> Span:
        """Where a blob lies, which the reader gives as a view of the file."""
        return Span(_address(blob) - _address(self.data) if blob else 0, len(blob))


def _address(view: bytes | memoryview) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data


def write_program(
    program: schema.Program,
    constants: Sequence[BytesLike] | None = None,
    mutable_data: Sequence[BytesLike] | None = None,
    named_data: DataPayload | None = None,
    *,
    extract_delegate_segments: bool = True,
    segment_alignment: int = container.SEGMENT_ALIGNMENT,
    constant_tensor_alignment: int | None = None,
    delegate_alignment: int | None = None,
) -> Cord:
    """The `.pte` of an emitted program, which is left unchanged. All data is borrowed.

    `constants` (by default, the program's `constant_buffer`) and `mutable_data` are indexed
    by `data_buffer_idx`, so entry 0 of each is a dummy.
    """
    from rushlight.formats.tables.writer import write_root  # readers need no FlatBuffers library

    if any(segment.size for segment in program.segments):
        raise InputError("cannot write a program that refers to the segments of another file")
    tensor_alignment = check_alignment(
        constant_tensor_alignment or _ALIGNMENT, "constant_tensor_alignment"
    )
    delegate_alignment = check_alignment(delegate_alignment or _ALIGNMENT, "delegate_alignment")
    if constants is None:
        constants = [buffer.storage for buffer in program.constant_buffer]

    segments = SegmentWriter(segment_alignment)
    stored = replace(program, constant_buffer=[], segments=segments.table)
    # The stock runtime wants the dummy offset even when there are no constants.
    stored.constant_segment = _add_tensors(segments, constants or [b""], tensor_alignment)
    if mutable_data is not None and len(mutable_data) > 1:
        stored.mutable_data_segments = [_add_tensors(segments, mutable_data, _ALIGNMENT)]
    if extract_delegate_segments:
        stored = _extract_delegates(stored, segments, delegate_alignment)
    if named_data is not None and named_data.named_data:
        stored.named_data = [
            schema.NamedData(*pair) for pair in segments.add_payload(named_data).items()
        ]

    flatbuffer = write_root(stored, PROGRAM_IDENTIFIER, delegate_alignment)
    header_size = container.round_up(_HEADER.size, delegate_alignment)
    end = header_size + len(flatbuffer)
    header = _HEADER.pack(_MAGIC, _HEADER.size, end, segments.base(end), len(segments.data))
    return segments.join(flatbuffer, header.ljust(header_size, b"\0"))


def _add_tensors(
    segments: SegmentWriter, buffers: Sequence[BytesLike], alignment: int
) -> schema.SubsegmentOffsets:
    data, offsets = Cord(), []
    for buffer in buffers:
        offsets.append(data.align(alignment))
        data.append(buffer)
    return schema.SubsegmentOffsets(segments.add(data, alignment), offsets)


def _extract_delegates(
    program: schema.Program, segments: SegmentWriter, alignment: int
) -> schema.Program:
    """A copy of the program whose delegates' payloads are in segments."""
    payloads, moved = program.backend_delegate_data, {}

    def extracted(delegate: schema.BackendDelegate) -> schema.BackendDelegate:
        index = delegate.processed.index
        if delegate.processed.location != schema.DataLocation.INLINE or index >= len(payloads):
            raise InputError(f"the program does not hold the payload for {delegate.id!r}")
        if index not in moved:
            moved[index] = segments.add(payloads[index].data, alignment)
        reference = schema.BackendDelegateDataReference(schema.DataLocation.SEGMENT, moved[index])
        return replace(delegate, processed=reference)

    plans = [
        replace(plan, delegates=[extracted(delegate) for delegate in plan.delegates])
        for plan in program.execution_plan
    ]
    return replace(program, execution_plan=plans, backend_delegate_data=[])
