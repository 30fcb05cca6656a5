"""Pieces that tests build their models from."""

from torch import nn


class Layers(nn.ModuleList):
    """Side by side, each with an input of its own, so that one export tests them all."""

    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def with_statistics(norm):
    """A new batch norm changes nothing, which would hide a wrong fold."""
    for tensor in (norm.weight.data, norm.bias.data, norm.running_mean):
        tensor.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm
