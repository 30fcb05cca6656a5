"""Bytes held in pieces, so that building a file never copies its weights."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from rushlight.errors import InputError
from rushlight.formats.checks import wrong_type

BytesLike = Any  # anything with the buffer protocol


class NotBytesError(InputError, TypeError):
    """Something other than contiguous bytes was given as data."""


def byte_view(data: BytesLike) -> bytes | memoryview:
    """The bytes of a contiguous buffer or array, not copied."""
    if isinstance(data, bytes):
        return data
    try:
        # NumPy cannot export bfloat16 and its kin as a buffer, but can export their bytes.
        if hasattr(data, "__array_interface__") and data.flags.c_contiguous:
            data = data.reshape(-1).view("uint8")
        view = memoryview(data)
        return view.cast("B") if view.nbytes else b""
    except (TypeError, ValueError) as error:
        raise NotBytesError(f"expected contiguous bytes, got {type(data).__name__}") from error


class Borrower:
    """A holder of memoryviews, which Python cannot copy or pickle. Its copies own their bytes."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: _owned(value) for name, value in vars(self).items()}


def _owned(value: Any) -> Any:
    if isinstance(value, list):
        return [_owned(item) for item in value]
    return bytes(value) if isinstance(value, memoryview) else value


class Cord(Borrower):
    """A sequence of borrowed buffers. They must not change until it has been written."""

    def __init__(self, data: BytesLike | Cord | None = None) -> None:
        self._buffers: list[bytes | memoryview] = []
        self._size = 0
        if data is not None:
            self.append(data)

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self._buffers)

    def append(self, data: BytesLike | Cord) -> None:
        buffers = data._buffers if isinstance(data, Cord) else [byte_view(data)]
        self._size += sum(map(len, buffers))
        self._buffers.extend(buffers)

    def buffers(self) -> Iterator[bytes | memoryview]:
        return iter(self._buffers)

    def overwritten(self, offset: int, patch: bytes) -> Cord:
        """Another cord of the same buffers, but with `patch` over the bytes at `offset`."""
        before, after, start = Cord(), Cord(), 0
        for buffer in (memoryview(each) for each in self._buffers):
            before.append(buffer[: max(offset - start, 0)])
            after.append(buffer[max(offset + len(patch) - start, 0) :])
            start += len(buffer)
        before.append(patch)
        before.append(after)
        return before

    def align(self, alignment: int) -> int:
        """Pad with zeros to a multiple of `alignment`, and return the new length."""
        if padding := -self._size % alignment:
            self.append(bytes(padding))
        return self._size

    def write_to_file(self, outfile: BinaryIO) -> None:
        try:
            outfile.write(b"")
        except AttributeError, TypeError, ValueError:
            raise wrong_type(outfile, "the file", 'open for writing in mode "wb"') from None
        for buffer in self._buffers:
            # An unbuffered file takes at most 2 GB a call, and says so only by its result.
            for start in range(0, len(buffer), 1 << 30):
                outfile.write(memoryview(buffer)[start : start + (1 << 30)])
