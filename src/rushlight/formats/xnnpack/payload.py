"""Reads and writes the bytes of an XNNPACK delegate."""

import struct
from typing import NamedTuple

from rushlight.errors import FormatError
from rushlight.formats.container import by_key, item_at, round_up
from rushlight.formats.cord import BytesLike, Cord
from rushlight.formats.pte import ProgramFile
from rushlight.formats.span import Span
from rushlight.formats.tables.reader import read_root
from rushlight.formats.xnnpack.graph import (
    EXTERNAL_INPUT,
    EXTERNAL_OUTPUT,
    MOST_DIMENSIONS,
    Graph,
    PerChannel,
    PerChannelGroup,
    TensorValue,
)
from rushlight.formats.xnnpack.nodes import inputs_of, outputs_of

# Zero, magic, header length, then the offset and size of the FlatBuffer and of the constants.
_HEADER = struct.Struct("<I4sHIIIQ")
_MAGIC = b"XH00"
_IDENTIFIERS = (b"XN01", b"XN00")
ALIGNMENT = 16
NAMED = 2**64 - 1
"""The offset of a constant that has a key."""


class Constant(NamedTuple):
    key: str | None
    """Its key in a `.ptd`, or None if `span` is within the program."""
    span: Span


class Payload:
    """The graph of a call with `arguments` arguments, with every id checked."""

    def __init__(self, file: ProgramFile, span: Span, arguments: int) -> None:
        self.name = f"an XNNPACK delegate of {file.name}"
        self._file = file
        tables, self._area = self._read_header(span)
        if (identifier := bytes(tables.of(file.data)[4:8])) not in _IDENTIFIERS:
            raise FormatError(
                f"{self.name} is damaged or needs a newer Rushlight: it is marked {identifier!r}"
            )
        self.table_bytes = tables.size
        self.graph = read_root(Graph, tables.of(file.data), self.name)
        self.values = by_key(((v.tensor.id_out, v) for v in self.graph.values), self.name)
        tensors = [value.tensor for value in self.graph.values]
        self.inputs = [each for each in tensors if each.flags & EXTERNAL_INPUT]
        self.outputs = [each for each in tensors if each.flags & EXTERNAL_OUTPUT]
        self._check_values(tensors, arguments)
        self._check_flow(tensors)

    def constant(self, index: int, size: int) -> Constant:
        """Where the first `size` bytes of a constant lie."""
        key = None
        if self._area is None:
            buffer = item_at(self.graph.constant_buffer or [], index, self.name, "a constant")
            room = self._file.span_of(buffer.storage)
        else:
            entry = item_at(self.graph.constant_data, index, self.name, "a constant")
            if not entry.named_key:
                room = self._part(self._area, entry.offset, entry.size, f"constant {index}")
            elif entry.named_key in self._file.named_data:
                room = self._file.named_data[entry.named_key]
            else:
                key, room = entry.named_key, Span(0, entry.size)
        return Constant(key, self._part(room, 0, size, f"the tensor in constant {index}"))

    def listed_scales(self, parameters: PerChannel | PerChannelGroup, count: int) -> Constant:
        """Where the float32 scales lie that releases before 0.7 list within the graph."""
        if len(parameters.scale) != count:
            raise self._damaged(f"a value has {len(parameters.scale)} scales, but needs {count}")
        return Constant(None, Span(self._file.span_of(parameters.start or b"").offset, 4 * count))

    def _damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self.name} is damaged: {cause}")

    def _part(self, whole: Span, offset: int, size: int, what: str) -> Span:
        if offset + size > whole.size:
            raise self._damaged(f"{what} ends at byte {offset + size:,}, of {whole.size:,}")
        return Span(whole.offset + offset, size)

    def _read_header(self, span: Span) -> tuple[Span, Span | None]:
        """The FlatBuffer, and the constants after it."""
        data = span.of(self._file.data)
        if data[4:8] != _MAGIC:
            return span, None
        self._part(span, 0, _HEADER.size, "its header")
        *_, tables, tables_size, constants, constants_size = _HEADER.unpack_from(data)
        return (
            self._part(span, tables, tables_size, "its graph"),
            self._part(span, constants, constants_size, "the area of its constants"),
        )

    def _check_values(self, tensors: list[TensorValue], arguments: int) -> None:
        for each in tensors:
            if each.num_dims != len(each.dims) or each.num_dims > MOST_DIMENSIONS:
                raise self._damaged(
                    f"value {each.id_out} has rank {each.num_dims} and {len(each.dims)} sizes"
                )
        for each in self.inputs + self.outputs:
            if each.external_id >= arguments:
                raise self._damaged(
                    f"value {each.id_out} is argument {each.external_id}, of {arguments}"
                )
        by_key(((each.external_id, each) for each in self.outputs), self.name)

    def _check_flow(self, tensors: list[TensorValue]) -> None:
        ready = {t.id_out for t in tensors if t.constant_buffer_idx or t.flags & EXTERNAL_INPUT}
        for position, node in enumerate(self.graph.nodes):
            what = f"node {position} ({type(node.operation).__name__})"
            lists = (each for each in vars(node.operation).values() if isinstance(each, list))
            if (axes := max(map(len, lists), default=0)) > MOST_DIMENSIONS:
                raise self._damaged(f"{what} describes {axes} axes")
            for number in inputs_of(node.operation):
                if number is not None and number not in ready:
                    raise self._damaged(f"{what} reads value {number}, which nothing has computed")
            for number in outputs_of(node.operation):
                if number in ready or number not in self.values:
                    raise self._damaged(f"{what} writes value {number}, which is taken or unknown")
                ready.add(number)
        for each in self.outputs:
            if each.id_out not in ready:
                raise self._damaged(f"nothing computes its result, value {each.id_out}")


def write_payload(graph: Graph, constants: BytesLike = b"") -> bytes:
    """`constants` is the area that the graph's constants without a key point into."""
    from rushlight.formats.tables.writer import write_root  # readers need no FlatBuffers library

    tables, area = write_root(graph, _IDENTIFIERS[0]), Cord(constants)
    start = round_up(_HEADER.size, ALIGNMENT)
    end = round_up(start + len(tables), ALIGNMENT)
    payload = Cord(_HEADER.pack(0, _MAGIC, _HEADER.size, start, len(tables), end, len(area)))
    for part in (tables, area):
        payload.align(ALIGNMENT)
        payload.append(part)
    return bytes(payload)
