"""Matmuls and convolutions of 8-bit activations and 8-bit or 4-bit weights, summed in int32."""

from collections.abc import Iterator

from rushlight.compiler.algorithms.integer.kernel import IntegerTiling
from rushlight.compiler.algorithms.integer.packing import IntegerSum
from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.index import size_of, upper
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.schedule.algorithm import Candidate, Tiled, tiled
from rushlight.compiler.schedule.costs import best_tile, cycles, weight_bytes
from rushlight.compiler.target import Target


def candidates(tensor: Tensor, node: Contraction, target: Target) -> Iterator[Candidate]:
    if not node.in_integers or node.n is None:
        return
    sums, height, width = IntegerSum(tensor, node, target), size_of(node.m), node.n.extent
    form, lanes = sums.form, target.lanes

    def pack() -> Tiled:
        spare = 2 if sums.nibbles or not form.accumulates else 0  # for products and unpacking
        limits = {"together": form.rows, "scalar_sums": form.scalar_sums}
        registers = target.registers - spare
        rows, vectors = best_tile(height, width, lanes, registers, target.machine, **limits)
        tiling = IntegerTiling(rows, vectors, form, upper(sums.group), sums.nibbles)
        return tiled(node, sums.total(vectors * lanes), tiling)

    if sums.is_possible():
        size = weight_bytes(node) / (1 + sums.nibbles)
        yield Candidate(cycles(node, target, 1 / form.depth), size, pack)
