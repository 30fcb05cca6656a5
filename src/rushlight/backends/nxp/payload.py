"""The Neutron payload: a header of single bytes, then a body, each part padded to 16."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from rushlight.backends.tflite.file import aligned
from rushlight.errors import UnsupportedError

HEADERS = ("0.7", "1.0", "1.1")
"""Each is named after the first release of ExecuTorch whose runtime reads it."""
HEADER_KEY = "payload_header"
_MOST_TENSORS = 255
_FILLER = 256


class Ports(NamedTuple):
    """For each of the NPU's inputs and outputs, its position among the call's."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    version: int = 0


def write_header(form: str, inputs: bytes, outputs: bytes, ports: Ports | None = None) -> bytes:
    """`inputs` and `outputs` hold a channels-last flag for each of the call's tensors."""
    if max(len(inputs), len(outputs)) > _MOST_TENSORS:
        raise UnsupportedError(
            f"A Neutron partition has at most {_MOST_TENSORS} inputs or results."
        )
    plain = Ports(list(range(len(inputs))), list(range(len(outputs))))
    ports = ports or plain
    needed = "1.1" if ports.version else "0.7" if ports == plain else "1.0"
    if HEADERS.index(form) < HEADERS.index(needed):
        raise UnsupportedError(
            f"This output of NXP's converter needs the runtime of ExecuTorch {needed} or later. "
            f'Use the backend "neutron-{needed}", or the compile spec with header="{needed}".'
        )
    counts = [len(ports.inputs), len(ports.outputs)]
    flags = [*(inputs[i] for i in ports.inputs), *(outputs[i] for i in ports.outputs)]
    mapped = [*counts, len(inputs), *flags, *ports.inputs, *ports.outputs]
    return aligned(
        bytes({"0.7": counts + flags, "1.0": mapped, "1.1": [*mapped, ports.version]}[form])
    )


def split_payload(form: str, payload: bytes) -> tuple[bytes, bytes]:
    """The flags and the body of a payload whose ports are in the call's order."""
    inputs, outputs, start = payload[0], payload[1], 2 if form == HEADERS[0] else 3
    size = len(write_header(form, bytes(inputs), bytes(outputs)))
    return payload[start : start + inputs + outputs], payload[size:]


def graph_as_body(model: bytes) -> bytes:
    """The same TFLite file, starting with two bytes that cannot pass for the header's padding.

    Those are the offset of its root table, which filler after the identifier pushes past 256.
    """
    (root,) = struct.unpack_from("<I", model)
    return aligned(struct.pack("<I", root + _FILLER) + model[4:8] + bytes(_FILLER) + model[8:])
