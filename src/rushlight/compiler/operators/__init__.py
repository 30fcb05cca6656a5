"""Each operator, written once as a function from tensors to tensors, in a file of its family."""

from rushlight.compiler.operators import (  # noqa: F401 (importing a family registers it)
    activations,
    arithmetic,
    convolution,
    creation,
    indexing,
    joining,
    linear,
    logic,
    normalization,
    pooling,
    reductions,
    scalars,
    views,
)
from rushlight.compiler.operators.registry import OPERATORS

__all__ = ["OPERATORS"]
