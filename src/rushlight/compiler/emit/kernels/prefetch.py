"""Prefetches a matmul's weights, where too few rows use each to hide its trip from memory."""

from typing import NamedTuple

from rushlight.compiler.dtypes import UINT8
from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.graph.index import Index, ceil_divide, lower


class Prefetcher(NamedTuple):
    """Between them, the tiles that read one block of weights ask for the next."""

    code: Evaluator
    block: Pointer
    block_bytes: int
    tile: Index
    tiles: Index

    def fetch(self, step: Index, step_bytes: int) -> None:
        """At a step of the depth, counted from the start of the block."""
        machine, stride = self.code.function.target.machine, ceil_divide(step_bytes, self.tiles)
        share = self.tile * (self.block_bytes // step_bytes) * stride
        ahead = machine.prefetch_bytes if self.tiles == 1 else self.block_bytes + share
        start = self.code.address(self.block.cast(UINT8), ahead)
        for line in range(0, step_bytes // max(lower(self.tiles), 1) or 1, machine.line_bytes):
            self.code.address(start, step * stride + line).prefetch(near=self.tiles == 1)
