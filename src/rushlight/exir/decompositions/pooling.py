"""Pooling of sequences, for which PyTorch's own rule fixes the length."""

from collections.abc import Sequence

from torch import Tensor

from rushlight.exir.decompositions.table import aten, decomposes


@decomposes(aten.max_pool1d.default)
def max_pool1d(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    options = [1, *kernel_size], [1, *(stride or kernel_size)], [0, *padding], [1, *dilation]
    return aten.max_pool2d_with_indices(x.unsqueeze(-2), *options, ceil_mode)[0].squeeze(-2)
