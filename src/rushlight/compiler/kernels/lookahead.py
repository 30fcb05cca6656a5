"""Prefetches a product's weights, where too few rows use each to hide its trip from memory."""

from typing import NamedTuple

from rushlight.compiler.dtypes import UINT8
from rushlight.compiler.ir.index import Index, ceil_divide, lower
from rushlight.compiler.kernels.evaluator import Evaluator
from rushlight.compiler.kernels.kernel import LINE_BYTES
from rushlight.compiler.language.memory import Pointer

_AHEAD = 6144


class Lookahead(NamedTuple):
    """Between them, the tiles that read one block of weights ask for the next."""

    code: Evaluator
    block: Pointer
    block_bytes: int
    tile: Index
    tiles: Index

    def fetch(self, step: Index, step_bytes: int) -> None:
        """At a step of the depth, counted from the start of the block."""
        pace = ceil_divide(step_bytes, self.tiles)
        share = self.tile * (self.block_bytes // step_bytes) * pace
        start = self.code.address(
            self.block.cast(UINT8), _AHEAD if self.tiles == 1 else self.block_bytes + share
        )
        for line in range(0, step_bytes // max(lower(self.tiles), 1) or 1, LINE_BYTES):
            self.code.address(start, step * pace + line).prefetch(near=self.tiles == 1)
