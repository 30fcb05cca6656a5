"""How a file takes tokens: its calling convention."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rushlight.errors import FormatError
from rushlight.runtime.model import Model


class Feeder(Protocol):
    context: int
    """The most tokens that the cache holds."""
    vocabulary: int

    def feed(self, tokens: Sequence[int], start: int, all_rows: bool = False) -> np.ndarray:
        """Put tokens in the cache from position `start` on, in place of whatever was there.

        The result is float32 logits [rows, vocabulary], for every token or only for the last.
        """


class RowFeeder:
    """Ours: `forward(tokens[1, n], start[1], rows[m]) -> logits[1, m, vocabulary]`."""

    def __init__(self, model: Model, context: int) -> None:
        self._forward = model.methods["forward"]
        signature = self._forward.signature
        match [list(port.shape) for port in (*signature.inputs, *signature.outputs)]:
            case [[1, chunk], [1], [rows], [1, _, vocabulary]] if chunk and rows and vocabulary:
                self._chunk, self._rows = chunk, min(chunk, rows)
                self.context, self.vocabulary = context, vocabulary
            case _:
                raise FormatError("the model's method does not take tokens, a start and rows")

    def feed(self, tokens: Sequence[int], start: int, all_rows: bool = False) -> np.ndarray:
        ids, step = np.array([tokens], np.int64), self._rows if all_rows else self._chunk
        logits = np.empty((len(tokens), self.vocabulary), np.float32) if all_rows else None
        for done in range(0, len(tokens), step):
            part = ids[:, done : done + step]
            count = part.shape[1]
            rows = np.arange(0 if all_rows else count - 1, count)
            last = self._forward(part, np.array([start + done]), rows)[0]
            if logits is not None:
                logits[done : done + count] = last
        return last if logits is None else logits
