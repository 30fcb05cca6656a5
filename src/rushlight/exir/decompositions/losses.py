"""Losses that PyTorch itself defines as custom operators."""

from typing import Any

import torch
import torch.nn.modules.linear_cross_entropy  # defines the operators
from torch import Tensor
from torch.nn import functional

from rushlight.exir.decompositions.table import decomposes, widened


def _widened(*operands: Tensor | None) -> list[Any]:
    return [each if each is None else widened(each) for each in operands]


@decomposes(torch.ops.torch_nn._linear_cross_entropy_batch_chunked_no_reduction.default)
def _of_each_sample(*arguments: Any) -> Tensor:
    x, matrix, target, bias, weight = _widened(*arguments[:5])
    logits, options = functional.linear(x, matrix, bias), {"ignore_index": arguments[5]}
    losses = functional.cross_entropy(logits, target, weight, reduction="none", **options)
    return losses.to(arguments[0].dtype)


@decomposes(torch.ops.torch_nn._linear_cross_entropy_batch_chunked.default)
def _of_the_batch(*arguments: Any) -> tuple[Tensor, ...]:
    """The loss, then its gradients for the input, matrix and bias, each empty unless wanted."""
    x, matrix, target, bias, weight = _widened(*arguments[:5])
    reduction, ignored = arguments[5:7]
    logits = functional.linear(x, matrix, bias)
    options = {"reduction": reduction, "ignore_index": ignored}
    loss = functional.cross_entropy(logits, target, weight, **options)

    classes = torch.arange(matrix.shape[0], device=x.device)
    chosen = ((classes == target[:, None]) & (target[:, None] != ignored)).to(x.dtype)
    shares = (chosen if weight is None else chosen * weight).sum(1, keepdim=True)
    if reduction == "mean":
        shares = torch.where(shares == 0, 0, shares / shares.sum())
    slopes = (logits.softmax(1) - chosen) * shares
    results = (
        loss,
        slopes @ matrix if arguments[-3] else loss.new_zeros(0, 0),
        slopes.T @ x if arguments[-2] else loss.new_zeros(0, 0),
        slopes.sum(0) if arguments[-1] else loss.new_zeros(0),
    )
    return tuple(each.to(arguments[0].dtype) for each in results)
