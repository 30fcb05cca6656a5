"""What the example backend stores in a `.pte`: a list of steps, as JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Any

BACKEND_ID = "ExampleBackend"


@dataclass
class Payload:
    """Values are numbered in order: the constants, then the inputs, then each step's result."""

    # Each is its shape and its elements.
    constants: list[tuple[list[int], list[float]]]
    # Each is an operation's name and the numbers of its operands.
    steps: list[tuple[str, list[int]]]
    outputs: list[int]

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Payload:
        fields: dict[str, Any] = json.loads(bytes(data))
        return cls(**fields)
