"""A method's planned memory, and the tensors that a program places in it."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from rushlight.errors import ExecutionError, FormatError, InputError
from rushlight.formats.checks import list_of, require_type
from rushlight.formats.cord import BytesLike, byte_view
from rushlight.runtime.native import allocate
from rushlight.runtime.tensor import Tensor

if TYPE_CHECKING:
    from rushlight.formats import schema


@runtime_checkable
class TensorSource(Protocol):
    def tensor_bytes(self, tensor: schema.Tensor, /) -> memoryview | None:
        """The stored bytes of a constant or of an initial state, if there are any."""


class MemoryManager:
    """Planned arenas, from memory id 1: for each, a byte count or a writable buffer to borrow."""

    def __init__(self, sizes: Iterable[int | BytesLike]) -> None:
        sizes = list_of(sizes, object, "sizes", "a byte count or a buffer")
        self._arenas = [_make_arena(item, number) for number, item in enumerate(sizes, start=1)]

    @property
    def sizes(self) -> list[int]:
        return [arena.size for arena in self._arenas]

    def arena(self, memory_id: int) -> np.ndarray:
        """An arena's bytes, writable."""
        if not 1 <= memory_id <= len(self._arenas):
            raise InputError(
                f"there is no arena {memory_id}: the memory manager has {len(self._arenas)}, "
                "numbered from 1"
            )
        return self._arenas[memory_id - 1]


def _make_arena(item: int | BytesLike, memory_id: int) -> np.ndarray:
    if not isinstance(item, Integral):
        arena = np.frombuffer(byte_view(item) or bytearray(), np.uint8)
        if not arena.flags.writeable:
            raise InputError(f"the buffer for arena {memory_id} is read-only")
        return arena
    size = int(item)
    if size < 0:
        raise InputError(f"arena {memory_id} cannot have {size} bytes")
    try:
        return allocate(size, f"arena {memory_id}")
    except ExecutionError as error:
        raise InputError(str(error)) from None


def parse_tensor(
    program: TensorSource, memory: MemoryManager | None, schema_tensor: schema.Tensor
) -> Tensor:
    """A constant (read-only), a planned tensor (in its arena) or an unplanned one (no data).

    A planned tensor with an initial state is reset to it.
    """
    from rushlight.formats import schema  # which loading a cached program does without

    require_type(program, TensorSource, "program", "a loaded Program")
    require_type(memory, MemoryManager | None, "memory", "a MemoryManager or None")
    require_type(schema_tensor, schema.Tensor, "schema_tensor", "a schema.Tensor (an EValue's val)")
    layout = schema_tensor.tensor_layout
    if fault := layout.fault():
        raise FormatError(f"the tensor {fault}")
    stored = program.tensor_bytes(schema_tensor)
    storage = None
    if stored is not None:
        storage = np.frombuffer(stored.toreadonly(), np.uint8)[: layout.nbytes]
        if storage.size < layout.nbytes:
            raise FormatError(f"{layout} needs {layout.nbytes:,} bytes, found {storage.size:,}")
    if (place := schema_tensor.allocation_info) is not None:
        if memory is None:
            raise InputError(f"{layout} is planned, so it needs a memory manager")
        arena, end = memory.arena(place.memory_id), place.memory_offset + layout.nbytes
        if end > arena.size:
            raise InputError(
                f"{layout} ends at byte {end:,} of arena {place.memory_id}, "
                f"which has {arena.size:,}"
            )
        initial, storage = storage, arena[place.memory_offset : end]
        if initial is not None:
            storage[:] = initial
    return Tensor(layout, storage, schema_tensor.shape_dynamism)
