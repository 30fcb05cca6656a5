"""What `.pte` and `.ptd` files share: a FlatBuffer, a header spliced into it, then segments."""

import math
import struct
from collections.abc import Iterable

from rushlight.errors import FormatError, InputError
from rushlight.formats.cord import BytesLike, Cord
from rushlight.formats.lookalikes import lookalike
from rushlight.formats.named_data import DataPayload, data_of
from rushlight.formats.schema import DataSegment

PROGRAM_IDENTIFIER = b"ET12"
DATA_IDENTIFIER = b"FT01"
HEADER_START = 8  # after the root offset and the identifier
SEGMENT_ALIGNMENT = 128

_KINDS = {PROGRAM_IDENTIFIER: "a program (.pte)", DATA_IDENTIFIER: "a data file (.ptd)"}
_WHERE_IT_GOES = {
    PROGRAM_IDENTIFIER: "give it as the program, and its .ptd file as the data",
    DATA_IDENTIFIER: "give its .pte file as the program, and this one as the data",
}


def check_identifier(data: memoryview, name: str, expected: bytes) -> None:
    found = bytes(data[4:HEADER_START])
    if found == expected:
        return
    if not data:
        raise FormatError(f"{name} is empty")
    if mistake := (_KINDS[found], _WHERE_IT_GOES[found]) if found in _KINDS else lookalike(data):
        raise FormatError(f"{name} is {mistake[0]}, not {_KINDS[expected]}: {mistake[1]}")
    require_size(data, name, HEADER_START, at_least=True)
    same_family = found[:2] == expected[:2] and found[2:].isdigit()
    verdict = "is in another version of the format of" if same_family else "is not"
    advice = "; it needs a newer Rushlight" if same_family and found > expected else ""
    raise FormatError(
        f"{name} {verdict} {_KINDS[expected]}: its identifier is {repr(found)[1:]}, "
        f"not {expected.decode()!r}{advice}"
    )


def check_version(name: str, version: int) -> None:
    if version > 0:
        raise FormatError(
            f"{name} needs a newer Rushlight: it has version {version}, and the newest known is 0"
        )


def require_size(
    data: memoryview, name: str, size: int, *, at_least: bool = False, detail: str = ""
) -> None:
    if len(data) < size:
        expected = f"at least {size:,}" if at_least else f"{size:,}"
        raise FormatError(
            f"{name} is truncated: expected {expected} bytes, found {len(data):,}{detail}"
        )


def read_header(data: memoryview, name: str, layout: struct.Struct) -> tuple[int, ...]:
    require_size(data, name, HEADER_START + layout.size, at_least=True)
    return layout.unpack_from(data, HEADER_START)


def item_at[T](items: list[T], index: int, name: str, what: str) -> T:
    if not 0 <= index < len(items):
        raise FormatError(f"{name} is damaged: {what} is number {index}, of {len(items)}")
    return items[index]


def by_key[K, T](pairs: Iterable[tuple[K, T]], name: str) -> dict[K, T]:
    found: dict[K, T] = {}
    for key, value in pairs:
        if key in found:
            raise FormatError(f"{name} is damaged: it has two entries named {key!r}")
        found[key] = value
    return found


def round_up(size: int, alignment: int) -> int:
    return size + -size % alignment


def check_alignment(alignment: int, what: str) -> int:
    if alignment <= 0 or alignment & (alignment - 1):
        raise InputError(f"{what} must be a power of two, got {alignment}")
    return alignment


class SegmentWriter:
    """Lays out segments, and joins them to the FlatBuffer that lists them."""

    def __init__(self, alignment: int) -> None:
        if alignment <= 0:
            raise InputError(f"segment_alignment must be positive, got {alignment}")
        self.table: list[DataSegment] = []
        self.data = Cord()
        self._alignment = alignment
        # The base suits every segment, so that alignments hold from the start of the file.
        self._base_alignment = alignment

    def add(self, data: BytesLike | Cord, alignment: int = 1) -> int:
        alignment = math.lcm(self._alignment, alignment)
        self._base_alignment = math.lcm(self._base_alignment, alignment)
        offset = self.data.align(alignment)
        self.data.append(data)
        self.table.append(DataSegment(offset, len(self.data) - offset))
        return len(self.table) - 1

    def add_payload(self, payload: DataPayload) -> dict[str, int]:
        """Add each buffer that a key names, once, and return each key's segment."""
        buffers = {}
        alignments: dict[int, int] = {}
        for key, entry in payload.named_data.items():
            index = entry.buffer_index
            buffers[index] = data_of(entry, payload.buffers, key)
            alignments[index] = math.lcm(alignments.get(index, 1), entry.alignment or 1)
        segments = {i: self.add(buffers[i], needed) for i, needed in alignments.items()}
        return {key: segments[entry.buffer_index] for key, entry in payload.named_data.items()}

    def base(self, tables_end: int) -> int:
        return round_up(tables_end, self._base_alignment)

    def join(self, flatbuffer: bytearray, header: bytes) -> Cord:
        """The whole file. Only the root offset spans the header, so only it moves."""
        (root,) = struct.unpack_from("<I", flatbuffer)
        file = Cord(struct.pack("<I", root + len(header)) + flatbuffer[4:HEADER_START] + header)
        file.append(memoryview(flatbuffer)[HEADER_START:])
        file.align(self._base_alignment)
        file.append(self.data)
        return file
