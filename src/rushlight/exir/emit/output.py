"""The result of emission: a program whose bytes have not been laid out in files yet."""

from dataclasses import dataclass
from typing import Any

from rushlight.formats.cord import Borrower, BytesLike
from rushlight.formats.metadata import Metadata
from rushlight.formats.schema import Buffer, Program


@dataclass
class EmitterOutput(Borrower):
    program: Program
    # By method, then by instruction.
    debug_handle_map: dict[str, dict[int, Any]]
    method_to_delegate_debug_id_map: dict[str, dict[int, dict[str, Any]]]
    instruction_id_to_num_outs_map: dict[str, dict[int, int]]
    # Initial states, indexed like the program's constants: entry 0 is a dummy.
    mutable_data: list[Buffer] | None
    external_constant_buffer: list[BytesLike]
    # Tag, then tensor name, to an index into `external_constant_buffer`.
    external_constant_map: dict[str, dict[str, int]] | None
    metadata: Metadata | None = None
