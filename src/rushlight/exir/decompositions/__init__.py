"""Which operators an exported file holds.

PyTorch's default table reduces most operators to Core ATen. The families here rewrite the rest,
in operators that ExecuTorch's runtime has too, wherever that is possible.
"""

import torch
from torch._decomp import get_decompositions
from torch.export.decomp_utils import CustomDecompTable

from rushlight.exir.decompositions import (  # noqa: F401 (importing a family registers it)
    attention,
    binning,
    losses,
    pointwise,
    pooling,
    sampling,
    scatters,
    selection,
    short_time,
    solvers,
)
from rushlight.exir.decompositions.suppression import torchvision_decompositions
from rushlight.exir.decompositions.table import DECOMPOSITIONS, aten

# PyTorch has rules for these, which its default table leaves out.
_ALSO_DECOMPOSED = [
    aten.linalg_vector_norm.default,
    aten.native_batch_norm.default,
    aten._batch_norm_no_update.default,
    aten._batch_norm_with_update_functional.default,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit.no_stats,
    aten.tril_indices.default,
    aten.triu_indices.default,
]
# It would turn these, which an edge graph may already hold, back into views.
_NEVER_DECOMPOSED = [
    aten.alias_copy.default,
    aten.expand_copy.default,
    aten.squeeze_copy.dim,
    aten.squeeze_copy.dims,
    aten.unsqueeze_copy.default,
    aten.diagonal_copy.default,
    aten.unfold_copy.default,
    aten.split_with_sizes_copy.default,
    # ... and these into gathers, whose indices must be checked.
    aten.reflection_pad1d.default,
    aten.reflection_pad2d.default,
    aten.reflection_pad3d.default,
    aten.replication_pad2d.default,
    aten.replication_pad3d.default,
]


def decomposition_table() -> CustomDecompTable:
    table = torch.export.default_decompositions()
    table.update(get_decompositions(_ALSO_DECOMPOSED) | DECOMPOSITIONS)
    table.update(torchvision_decompositions())
    for operator in _NEVER_DECOMPOSED:
        table.pop(operator, None)
    return table
