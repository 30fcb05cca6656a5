"""Vela's output as the stream of named blocks that ExecuTorch's Ethos-U runtime reads."""

import struct
from collections.abc import Mapping

import numpy as np

from rushlight.backends.tflite.file import aligned

_BLOCK_HEADER = struct.Struct("<16sI12x")


def write_payload(arrays: Mapping[str, np.ndarray]) -> bytes:
    blocks = {
        "vela_bin_stream": b"",
        "cmd_data": arrays["cmd_data"].tobytes(),
        "weight_data": arrays["weight_data"].tobytes(),
        "scratch_size": struct.pack("<I", int(arrays["scratch_size"])),
        "inputs": _ports(arrays, "input"),
        "outputs": _ports(arrays, "output"),
        "vela_end_stream": b"",
    }
    return b"".join(
        _BLOCK_HEADER.pack(name.encode(), len(data)) + aligned(data)
        for name, data in blocks.items()
    )


def _ports(arrays: Mapping[str, np.ndarray], side: str) -> bytes:
    """A count, then for each tensor its six sizes, its element's size, its offset and region."""
    fields = ("shape", "elem_size", "offset", "region")
    rows = np.column_stack([arrays[f"{side}_{field}"].astype(np.int64) for field in fields])
    return struct.pack("<i", len(rows)) + rows.astype("<i4").tobytes()
