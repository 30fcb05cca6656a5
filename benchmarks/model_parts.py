"""What the benchmark models are put together with."""

import torch
from torch import nn

Built = tuple[nn.Module, tuple[torch.Tensor, ...]]


class OneOutput(nn.Module):
    """A transformers model that returns one field of its output."""

    def __init__(self, model: nn.Module, field: str) -> None:
        super().__init__()
        self.model = model
        self.field = field

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return getattr(self.model(x), self.field)


class TextEncoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def with_statistics(module: nn.Module, x: torch.Tensor) -> Built:
    """Give batch norms real statistics, so that random weights keep activations alive."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        module.train()(torch.randn(8, *x.shape[1:]))
    return module, (x,)
