"""Losses that PyTorch itself defines as custom operators."""

from typing import Any

import torch
import torch.nn.modules.linear_cross_entropy  # defines the operators
from torch import Tensor
from torch.nn import functional

from rushlight.exir.decompositions.table import decomposes, widened


def _linear_cross_entropy(*operands: Any, **options: Any) -> Tensor:
    x, matrix, target = map(widened, operands[:3])
    bias, weight = (each if each is None else widened(each) for each in operands[3:])
    logits = functional.linear(x, matrix, bias)
    return functional.cross_entropy(logits, target, weight, **options).to(operands[0].dtype)


@decomposes(torch.ops.torch_nn._linear_cross_entropy_batch_chunked_no_reduction.default)
def _of_each_sample(*arguments: Any) -> Tensor:
    return _linear_cross_entropy(*arguments[:5], reduction="none", ignore_index=arguments[5])


@decomposes(torch.ops.torch_nn._linear_cross_entropy_batch_chunked.default)
def _of_the_batch(*arguments: Any) -> tuple[Tensor, ...]:
    if any(arguments[-3:]):  # it is asked for its gradients too
        return NotImplemented
    options = zip(("reduction", "ignore_index", "label_smoothing"), arguments[5:8], strict=True)
    loss = _linear_cross_entropy(*arguments[:5], **dict(options))
    return loss, loss.new_zeros(0, 0), loss.new_zeros(0, 0), loss.new_zeros(0)
