"""Links an ELF object into code that runs at any page's address.

LLVM's linker can do this too, but loading LLVM takes longer than the rest of a warm start, and
more memory than most models.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SYMBOLS, _RELOCATIONS, _ZEROS = 2, 4, 8
_WRITTEN, _LOADED = 1, 2
_PAGE = 4096
_MOST_BYTES = 128 << 20
"""As far as an AArch64 call reaches."""
_WORD = struct.Struct("<I")


class Image(NamedTuple):
    code: bytes
    symbols: dict[str, int]
    """The offset of each that it offers."""
    imports: dict[str, int]
    """The offset of the 8 bytes that must hold each outside function's address."""


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    subject: int
    alignment: int
    entry_size: int


_Patch = Callable[[int, int, int], int]
"""From the word at a place, the offset that it refers to and its own offset, to the new word."""


def _distance(word: int, target: int, place: int) -> int:
    return (target - place) & 0xFFFFFFFF


def _branch(word: int, target: int, place: int) -> int:
    return word & ~0x3FFFFFF | (target - place) >> 2 & 0x3FFFFFF


def _pages(word: int, target: int, place: int) -> int:
    pages = target // _PAGE - place // _PAGE
    return word & 0x9F00001F | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _within_page(unit: int) -> _Patch:
    return lambda word, target, place: word & ~(0xFFF << 10) | target % _PAGE // unit << 10


class _Machine(NamedTuple):
    jump: bytes
    """Eight bytes that jump to the address which follows them."""
    patches: dict[int, _Patch]
    """By the relocation's number in the machine's ABI."""


_MACHINES = {
    62: _Machine(bytes.fromhex("ff2502000000cccc"), {2: _distance, 4: _distance}),  # x86-64
    183: _Machine(  # AArch64
        struct.pack("<2I", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
        {261: _distance, 275: _pages, 282: _branch, 283: _branch}
        | {n: _within_page(unit) for n, unit in {277: 1, 278: 1, 284: 2, 285: 4, 286: 8}.items()}
        | {299: _within_page(16)},
    ),
}


def link(data: bytes) -> Image | None:
    """None for an object that needs more than read-only sections and calls to the outside."""
    machine = _MACHINES.get(int.from_bytes(data[18:20], "little"))
    if not data.startswith(_ELF64_LITTLE_ENDIAN) or machine is None:
        return None
    table, count = struct.unpack_from("<Q12xH", data, 40)
    sections = [
        _Section(*struct.unpack_from("<IIQQQQIIQQ", data, table + 64 * n)) for n in range(count)
    ]

    def contents(section: _Section) -> bytes:
        return data[section.offset : section.offset + section.size]

    code, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & _LOADED:
            if section.flags & _WRITTEN or section.kind == _ZEROS or section.alignment > _PAGE:
                return None
            code += bytes(-len(code) % max(section.alignment, 1))
            starts[number] = len(code)
            code += contents(section)
    code += bytes(-len(code) % 16)

    listing = next(section for section in sections if section.kind == _SYMBOLS)
    names, offsets, symbols, imports = contents(sections[listing.link]), [], {}, {}
    for start, kind, _, home, value, _ in struct.iter_unpack("<IBBHQQ", contents(listing)):
        offsets.append(starts[home] + value if home in starts else None)
        if kind >> 4:  # it is not local
            name = names[start : names.index(0, start)].decode()
            if home in starts:
                symbols[name] = starts[home] + value
            else:
                offsets[-1], imports[name] = len(code), len(code) + len(machine.jump)
                code += machine.jump + bytes(8)

    for section in sections:
        if section.kind == _RELOCATIONS and section.subject in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(section)):
                patch, target = machine.patches.get(kind), offsets[symbol]
                if patch is None or target is None:
                    return None
                place = starts[section.subject] + offset
                (word,) = _WORD.unpack_from(code, place)
                _WORD.pack_into(code, place, patch(word, target + addend, place))
    return Image(bytes(code), symbols, imports) if len(code) < _MOST_BYTES else None
