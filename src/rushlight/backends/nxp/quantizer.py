"""Static int8 for Neutron."""

from typing import Any

import torch
from torch.fx import Node

from rushlight.backends.tflite.quantizer import NpuQuantizer
from rushlight.quantization.layers import LINEAR, overloads

# isort: split
from torchao.quantization.pt2e import FakeQuantize, MinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationSpec

_SMALLEST_SCALE = 1e-12


class NeutronQuantizer(NpuQuantizer):
    """A linear layer's weights have one scale, as in NXP's own flow."""

    left_in_float = overloads("softmax", "gelu", "elu")

    def weight_spec(self, layer: Node) -> Any:
        if layer.target is not LINEAR:
            return super().weight_spec(layer)
        kind = FakeQuantize if self.for_training else MinMaxObserver
        observer = kind.with_args(eps=_SMALLEST_SCALE)
        return QuantizationSpec(torch.int8, observer, -127, 127, torch.per_tensor_symmetric)
