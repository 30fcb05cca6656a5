"""The CPU's ways to compute a contraction.

Each module says which candidates it has for a node and what they cost, how to pack the operands,
and how to emit the kernel. So an algorithm spans two stages, and neither of them imports it.
"""

from rushlight.compiler.algorithms import attention, depthwise, direct, integer, sparse, winograd
from rushlight.compiler.emit.kernels.fused import Fused
from rushlight.compiler.emit.kernels.loops import Loops
from rushlight.compiler.emit.kernels.routines import Rows
from rushlight.compiler.schedule.algorithm import Algorithm, Backend
from rushlight.compiler.schedule.kernel import Kernel
from rushlight.compiler.schedule.nest import Nest
from rushlight.compiler.target import Target

ALGORITHMS = (
    Algorithm("tile_attention", attention.candidates),
    Algorithm("tile_integers", integer.candidates),
    Algorithm("use_winograd", winograd.candidates, optional=True),
    Algorithm("skip_zeros", sparse.candidates, optional=True),
    Algorithm("slide_windows", depthwise.candidates),
    Algorithm("tile_products", direct.candidates),
)


def _formula_kernel(nest: Nest, target: Target) -> Kernel:
    """Pooling slides windows as a depthwise convolution does."""
    return (depthwise.Window if depthwise.Window.suits(nest) else Loops)(nest, target)


CPU = Backend(ALGORITHMS, _formula_kernel, Rows, Fused)
