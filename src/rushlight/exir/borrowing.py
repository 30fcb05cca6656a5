"""A program borrows its model's weights until it is written. Checksums show if they changed.

PyTorch's own count of changes misses writes through `.data`, through NumPy and in inference mode.
"""

import zlib
from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch.export import ExportedProgram

from rushlight.errors import ExportError
from rushlight.exir import graphs
from rushlight.formats.cord import BytesLike, Cord

_CHECKSUMS = "rushlight_checksums"


def is_dense(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and tensor.layout == torch.strided and not tensor.is_quantized


def bytes_of(tensor: torch.Tensor) -> Any:
    """A tensor's elements in row-major order. A contiguous tensor is borrowed, not copied."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided([dense.numel()], [1])
    return flat.view(torch.uint8).numpy().data.toreadonly()


def remember_weights(programs: Collection[ExportedProgram]) -> None:
    """Note the checksums that a program lacks. The later stages' programs inherit them."""
    changing = {name for program in programs for name in graphs.mutated_names(program)}
    found: dict[Hashable, int] = {}
    for program in programs:
        known = program.graph_module.meta.get(_CHECKSUMS, {})
        program.graph_module.meta[_CHECKSUMS] = {
            key: known[key] if key in known else _checksum(tensor, found)
            for key, tensor in _weights(program).items()
            if key[0] not in changing
        }


def require_same_weights(programs: Collection[ExportedProgram]) -> None:
    """Refuse weights that have changed since `remember_weights`."""
    found: dict[Hashable, int] = {}
    for program in programs:
        known = program.graph_module.meta.get(_CHECKSUMS, {})
        for key, tensor in _weights(program).items():
            if key in known and known[key] != _checksum(tensor, found):
                raise _changed(key[0])


def _weights(program: ExportedProgram) -> dict[tuple[str, int], torch.Tensor]:
    """By name and identity, since a pass may put a tensor of its own in another's place."""
    stored = graphs.stored_tensors(program).values()
    return {(name, id(tensor)): tensor for name, tensor in stored if is_dense(tensor)}


def _checksum(tensor: torch.Tensor, found: dict[Hashable, int]) -> int:
    if (memory := graphs.memory_of(tensor)) not in found:
        found[memory] = zlib.crc32(bytes_of(tensor))
    return found[memory]


def _changed(name: str) -> ExportError:
    return ExportError(
        f"{name} has changed since the export, which borrows the model's weights. "
        "Save before changing them, or export again."
    )


class Loans:
    """The buffers that a finished program has borrowed."""

    def __init__(self) -> None:
        self._checksums: list[tuple[str, BytesLike, int]] = []
        self._addresses: list[tuple[str, torch.Tensor, int]] = []

    def add(self, name: str, data: BytesLike | Cord, owner: torch.Tensor | None = None) -> None:
        for buffer in Cord(data).buffers():
            if not isinstance(buffer, bytes):
                self._checksums.append((name, buffer, zlib.crc32(buffer)))
        if owner is not None:
            self._addresses.append((name, owner.detach(), owner.data_ptr()))

    def require_unchanged(self) -> None:
        # `share_memory` moves a tensor and frees its old bytes, so those must not be read.
        for name, owner, address in self._addresses:
            if owner.data_ptr() != address:
                raise _changed(name)
        for name, buffer, checksum in self._checksums:
            if zlib.crc32(buffer) != checksum:
                raise _changed(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a program owns its bytes, so they must still be the exported ones."""
        self.require_unchanged()
        return Loans, ()
