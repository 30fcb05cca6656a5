"""The cost model that all algorithms share, so that their candidates can be compared."""

from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.expression import Load
from rushlight.compiler.graph.index import Axis, Index, remembered, size_of, upper
from rushlight.compiler.graph.term import find
from rushlight.compiler.machine import Machine
from rushlight.compiler.target import Target


def cycles(node: Contraction, target: Target, share: float = 1.0) -> float:
    """For a contraction whose arithmetic takes `share` of what a direct float32 tile's would."""
    rows, depth = upper(size_of(node.m)), upper(size_of(node.k))
    return matmul_cycles(node, rows, depth, target, share)


def matmul_cycles(
    node: Contraction, rows: int, depth: int, target: Target, share: float = 1.0
) -> float:
    """For the node's batches and columns, with any rows and depth."""
    machine = target.machine
    weights = upper(size_of(node.batch)) * depth * (upper(node.n.extent) if node.n else 1)
    arithmetic = share * rows * weights / target.lanes / machine.multiply_adds_per_cycle
    memory = node.operand_types[1].itemsize * weights / machine.bytes_per_cycle
    return max(arithmetic, memory) + machine.exposed_share * min(arithmetic, memory)


def weight_bytes(node: Contraction) -> int:
    """Of the right operand as it is stored, if it is constant."""
    if not all(load.tensor.constant for load in find(Load, node.right)):
        return 0
    axes = (each for each in node.right.free if isinstance(each, Axis))
    return upper(size_of(axes)) * node.operand_types[1].itemsize


@remembered
def best_tile(
    height: Index,
    width: Index,
    lanes: int,
    registers: int,
    machine: Machine,
    together: int = 1,
    rows: int = 0,
    scalar_sums: int = 0,
) -> tuple[int, int]:
    """Its rows and its vectors. `together` rows share an instruction. `rows` fixes their count.

    Sums that are scalars are limited by their own number, and not by the vector registers.
    """
    candidates = (
        (count, vectors)
        for count in ([rows] if rows else range(together, machine.row_pointers + 1, together))
        for vectors in range(1, machine.most_vectors + 1)
        # One row uses each vector once, straight from memory.
        if count * vectors + (vectors * together if count > 1 else 1) + 1 <= registers
        and (not scalar_sums or count * vectors * lanes <= scalar_sums)
    )
    return min(
        candidates, key=lambda tile: tile_cycles(tile[0], tile[1], height, width, lanes, machine)
    )


def tile_cycles(
    rows: int, vectors: int, height: Index, width: Index, lanes: int, machine: Machine
) -> float:
    """For one step of the depth, in all the tiles that cover a result."""
    arithmetic = rows * vectors / machine.multiply_adds_per_cycle
    step = max(arithmetic, (rows + vectors) / machine.loads_per_cycle, machine.latency)
    step += machine.vector_cycles * vectors + machine.broadcast_cycles * rows
    return step * _expected_tiles(height, rows) * _expected_tiles(width, vectors * lanes)


def _expected_tiles(extent: Index, size: int) -> float:
    if isinstance(extent, int):
        return -(-extent // size)
    return max(upper(extent) / 2 / size + 0.5, 1)
