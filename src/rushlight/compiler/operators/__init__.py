"""Each operator, written once as a function from tensors to tensors, in a file of its family."""

from rushlight.compiler.operators import (  # noqa: F401 (importing a family registers it)
    accumulating,
    activations,
    arithmetic,
    complex_numbers,
    convolution,
    creation,
    distances,
    factorisations,
    fourier,
    gradients,
    grids,
    indexing,
    joining,
    language_models,
    linear,
    logic,
    masks,
    normalization,
    packed,
    patterns,
    pooling,
    quantized,
    randomness,
    reductions,
    resizing,
    scalars,
    scans,
    sorting,
    special,
    spectra,
    uniqueness,
    views,
)
from rushlight.compiler.operators.complex_support import OPERATORS

__all__ = ["OPERATORS"]
