"""Bytes stored under keys, in a program or beside it."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rushlight.errors import InputError
from rushlight.formats.arrays import borrow_array, is_array
from rushlight.formats.cord import Borrower, BytesLike, Cord, byte_view
from rushlight.formats.layout import TensorLayout


@dataclass
class DataEntry:
    buffer_index: int
    alignment: int
    tensor_layout: TensorLayout | None


def data_of(entry: DataEntry, buffers: Sequence[BytesLike], key: str) -> BytesLike:
    """A function, since the entry may be ExecuTorch's own."""
    if not 0 <= entry.buffer_index < len(buffers):
        raise InputError(f"{key!r} names buffer {entry.buffer_index}, of {len(buffers)}")
    return buffers[entry.buffer_index]


@dataclass
class DataPayload(Borrower):
    """The content of one file. Several keys may name one buffer."""

    buffers: Sequence[BytesLike]
    named_data: dict[str, DataEntry]


class DataSerializer(ABC):
    """A file format for external data."""

    @abstractmethod
    def serialize(self, data: DataPayload) -> Cord: ...

    @abstractmethod
    def deserialize(self, blob: Cord) -> DataPayload: ...


@dataclass
class NamedDataStoreOutput(Borrower):
    buffers: list[BytesLike]
    pte_data: dict[str, DataEntry]
    external_data: dict[str, dict[str, DataEntry]]  # by tag, then by key


class BufferPool(Borrower):
    """Borrowed buffers, each distinct content once."""

    def __init__(self) -> None:
        self.buffers: list[bytes | memoryview] = []
        # Size and ends tell most weights apart, so only those that share them are hashed.
        self._first_alike: dict[tuple[int, bytes, bytes], int] = {}
        self._hashed: set[int] = set()
        self._by_digest: dict[bytes, int] = {}

    def add(self, data: BytesLike) -> int:
        """The index in `buffers` of these bytes."""
        data, fresh = byte_view(data), len(self.buffers)
        index = self._first_alike.setdefault(
            (len(data), bytes(data[:64]), bytes(data[-64:])), fresh
        )
        if index != fresh:
            if index not in self._hashed:
                self._hashed.add(index)
                self._by_digest[_digest(self.buffers[index])] = index
            index = self._by_digest.setdefault(_digest(data), fresh)
        if index == fresh:
            self.buffers.append(data)
        return index


def _digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()


class NamedDataStore:
    """Collects data by key. A key names one content, whichever files it is bound for."""

    def __init__(self) -> None:
        self._pool = BufferPool()
        self._entries: dict[str, DataEntry] = {}
        self.pte_data: dict[str, DataEntry] = {}
        self.external_data: dict[str, dict[str, DataEntry]] = {}

    @property
    def buffers(self) -> list[bytes | memoryview]:
        return self._pool.buffers

    def add_named_data(
        self,
        key: str,
        data: BytesLike,
        alignment: int | None = 1,
        external_tag: str | None = None,
        tensor_layout: TensorLayout | None = None,
    ) -> None:
        """Add bytes or a tensor, borrowed, to the program or to the file `external_tag`.

        A key that is added again stays in its first file, aligned to suit both requests.
        """
        alignment = 1 if alignment is None else alignment
        if alignment <= 0:
            raise InputError(f"the alignment of {key!r} must be positive, got {alignment}")
        if is_array(data):
            actual = TensorLayout.from_tensor(data)
            if tensor_layout not in (None, actual):
                raise InputError(f"{key!r} is {actual}, but its given layout is {tensor_layout}")
            data, tensor_layout = borrow_array(data).transpose(actual.dim_order), actual
        data = byte_view(data)
        if entry := self._entries.get(key):
            self._require_same(key, entry, data, tensor_layout)
            entry.alignment = math.lcm(entry.alignment, alignment)
            entry.tensor_layout = entry.tensor_layout or tensor_layout
            return
        entry = self._entries[key] = DataEntry(self._pool.add(data), alignment, tensor_layout)
        if external_tag is None:
            self.pte_data[key] = entry
        else:
            self.external_data.setdefault(external_tag, {})[key] = entry

    def _require_same(
        self, key: str, entry: DataEntry, data: bytes | memoryview, layout: TensorLayout | None
    ) -> None:
        held = self.buffers[entry.buffer_index]
        if held is not data and (len(held) != len(data) or _digest(held) != _digest(data)):
            raise InputError(
                f"the key {key!r} already names different data "
                f"({len(held):,} bytes; the new data has {len(data):,})"
            )
        if layout and entry.tensor_layout and layout != entry.tensor_layout:
            raise InputError(f"the key {key!r} already names {entry.tensor_layout}, not {layout}")

    def merge_named_data_store(self, other: NamedDataStoreOutput) -> None:
        """Add all of `other`, or none of it if a key conflicts."""
        additions = [
            (key, byte_view(data_of(entry, other.buffers, key)), entry, tag)
            for tag, entries in [(None, other.pte_data), *other.external_data.items()]
            for key, entry in entries.items()
        ]
        for key, data, entry, _ in additions:
            if key in self._entries:
                self._require_same(key, self._entries[key], data, entry.tensor_layout)
        for key, data, entry, tag in additions:
            self.add_named_data(key, data, entry.alignment, tag, entry.tensor_layout)

    def get_named_data_store_output(self) -> NamedDataStoreOutput:
        """A snapshot, which later additions leave alone."""

        def copied(entries: dict[str, DataEntry]) -> dict[str, DataEntry]:
            # A file holds a buffer once, so every key for it gets the alignment that all need.
            needed = defaultdict[int, list[int]](list)
            for entry in entries.values():
                needed[entry.buffer_index].append(entry.alignment)
            return {
                key: replace(entry, alignment=math.lcm(*needed[entry.buffer_index]))
                for key, entry in entries.items()
            }

        external = {tag: copied(entries) for tag, entries in self.external_data.items()}
        return NamedDataStoreOutput(list(self.buffers), copied(self.pte_data), external)
