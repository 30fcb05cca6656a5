"""Attention as two tiled matmuls around a running softmax. It packs nothing ahead of time."""

from collections.abc import Iterator
from functools import partial

from rushlight.compiler.algorithms.attention.kernels import AttentionTiling
from rushlight.compiler.graph.contraction import Contraction, as_contraction
from rushlight.compiler.graph.expression import Reduce
from rushlight.compiler.graph.index import Axis, Quotient, size_of, upper
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.term import find, substitute
from rushlight.compiler.schedule.algorithm import Candidate, Tiled, tiled
from rushlight.compiler.schedule.costs import best_tile, cycles, tile_cycles, weight_bytes
from rushlight.compiler.target import Target


def candidates(tensor: Tensor, node: Contraction, target: Target) -> Iterator[Candidate]:
    if node.is_attention:
        # The scores take about as long again as mixing the values does.
        yield Candidate(2 * cycles(node, target), weight_bytes(node), partial(_pack, node, target))


def _pack(node: Contraction, target: Target) -> Tiled:
    node, machine, lanes = _by_shared_heads(node), target.machine, target.lanes
    (key,), (scores,), height = node.k, find(Reduce, node.left), size_of(node.m)
    assert node.n is not None
    widths = key.extent, node.n.extent
    expected_keys = key.extent if isinstance(key.extent, int) else upper(key.extent) / 2
    depths = upper(scores.axes[0].extent), expected_keys

    def vectors(rows: int) -> list[int]:
        return [
            best_tile(height, n, lanes, target.registers, machine, rows=rows)[1] for n in widths
        ]

    def both(rows: int) -> float:
        matmuls = zip(vectors(rows), widths, depths, strict=True)
        total = sum(tile_cycles(rows, v, height, n, lanes, machine) * k for v, n, k in matmuls)
        return total * max(machine.rows_to_hide_loads / rows, 1)

    rows = min(range(1, min(machine.row_pointers, target.registers - 2) + 1), key=both)
    key_vectors, value_vectors = vectors(rows)
    return tiled(node, node.reduction, AttentionTiling(rows, value_vectors, key_vectors))


def _by_shared_heads(node: Contraction) -> Contraction:
    """Split off the heads that share keys and values, so that they become rows of one tile."""
    for quotient in find(Quotient, node.right):
        heads, group = quotient.args
        is_proper = isinstance(group, int) and heads in node.axes[:-1] and heads.extent != group
        if is_proper and heads.extent % group == 0:
            parts = Axis(f"{heads}a", heads.extent // group), Axis(f"{heads}b", group)
            moved = node.map(partial(substitute, values={heads: parts[0] * group + parts[1]}))
            return _by_shared_heads(as_contraction(moved.with_axis(heads, *parts)) or node)
    return node
