"""Observers, which torchao places on tensors and then turns into quantizing operators."""

import hashlib
import operator
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # defines `quantized_decomposed`
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantizeBase
from torchao.quantization.pt2e.observer import MinMaxObserver, ObserverBase

from rushlight.quantization import histogram
from rushlight.quantization.gptq import Feedback
from rushlight.quantization.histogram import Histogram
from rushlight.quantization.int4 import quantize_int4
from rushlight.quantization.int8 import quantize_int8
from rushlight.quantization.unlifting import add_tensor, tensor_of

decomposed = torch.ops.quantized_decomposed

Chosen = dict[Hashable, tuple[torch.Tensor, torch.Tensor]]
"""Packed int4 values and their scales, by the contents of the float weight."""


def observer_at(module: GraphModule, node: Node) -> Any:
    called = module.get_submodule(str(node.target)) if node.op == "call_module" else None
    return called if isinstance(called, ObserverBase | FakeQuantizeBase) else None


class RangeObserver(MinMaxObserver):
    """Chooses the range with the least squared error, from rounding and clipping together."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"eps": torch.finfo().smallest_normal} | options)
        self._bins = np.zeros(histogram.BINS, np.int64)
        self.shared: Histogram | None = None
        """The values of all the tensors that have this one's range, if those are observed apart."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel():
            self._bins += histogram.count(x.detach().float().reshape(-1).numpy())
        return super().forward(x)

    def has_observed(self) -> bool:
        return bool(self._bins.any())

    def is_finite(self) -> bool:
        ends = self.min_val, self.max_val
        return not self.has_observed() or all(end.isfinite() for end in ends)

    def histogram(self) -> Histogram:
        steps = self.quant_max - self.quant_min
        return Histogram.of(self._bins, float(self.min_val), float(self.max_val), steps)

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = (self.shared or self.histogram()).limits
        # Zeros fit any range, and the least scale would make others' ratios to it overflow.
        limits = torch.tensor([low, high] if low < high else [0, 1], dtype=torch.float32)
        scale, zero = self._calculate_qparams(*limits / 2)  # The whole width could overflow.
        return scale * 2, zero


class Rewriter(ObserverBase):
    """An observer that needs no data. torchao calls `convert` to have it replace its own node."""

    def __init__(self, dtype: torch.dtype, **unused: Any) -> None:
        super().__init__(dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def calculate_qparams(self, **unused: Any) -> None:
        raise NotImplementedError("The parameters are chosen by `convert`.")

    def convert(self, module: GraphModule, node: Node) -> None:
        with module.graph.inserting_before(node):
            node.replace_all_uses_with(self.dequantized(module, node.all_input_nodes[0]))
        module.graph.erase_node(node)

    def dequantized(self, module: GraphModule, source: Node) -> Node:
        raise NotImplementedError


class PerTokenObserver(Rewriter):
    """Each row gets its own range while the model runs."""

    def dequantized(self, module: GraphModule, source: Node) -> Node:
        call = module.graph.call_function
        chosen = call(decomposed.choose_qparams_per_token_asymmetric.default, (source, torch.int8))
        scale, zero = (call(operator.getitem, (chosen, part)) for part in (0, 1))
        scheme = (scale, zero, -128, 127, torch.int8)
        stored = call(decomposed.quantize_per_token.default, (source, *scheme))
        return call(decomposed.dequantize_per_token.default, (stored, *scheme, torch.float32))


class PerGroupObserver(Rewriter):
    """Each group along a row gets its own scale, so that an outlier coarsens only its group."""

    def __init__(self, dtype: torch.dtype, group: int, **unused: Any) -> None:
        super().__init__(dtype)
        self.group = group

    def dequantized(self, module: GraphModule, source: Node) -> Node:
        rounding = torch.ops.rushlight.round_to_int8.default
        return module.graph.call_function(rounding, (source, self.group))


class Int8WeightObserver(Rewriter):
    def __init__(self, dtype: torch.dtype, ch_axis: int = 0, **unused: Any) -> None:
        super().__init__(dtype)
        self.axis = ch_axis

    def dequantized(self, module: GraphModule, source: Node) -> Node:
        weight = tensor_of(module, source).detach()
        stored, scales = quantize_int8(weight, self.axis)
        return module.graph.call_function(
            decomposed.dequantize_per_channel.default,
            (
                add_tensor(module, f"{source.name}_int8", stored),
                add_tensor(module, f"{source.name}_scales", scales),
                *(None, self.axis, -127, 127, torch.int8),
            ),
        )


class Int4WeightObserver(Rewriter):
    def __init__(self, dtype: torch.dtype, group: int, signed_scales: bool, **unused: Any) -> None:
        super().__init__(dtype)
        self.group, self.signed_scales = group, signed_scales
        self.chosen: Chosen = {}

    def choose(
        self, weight: torch.Tensor, feedback: Feedback | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The first choice stands, so that methods which share a weight store it once."""
        weight = weight.detach().contiguous()
        key = weight.shape, hashlib.sha256(weight.numpy().data).digest()
        if key not in self.chosen:
            self.chosen[key] = quantize_int4(weight, self.group, self.signed_scales, feedback)
        return self.chosen[key]

    def dequantized(self, module: GraphModule, source: Node) -> Node:
        packed, scales = self.choose(tensor_of(module, source))
        return module.graph.call_function(
            torch.ops.rushlight.dequantize_int4.default,
            (
                add_tensor(module, f"{source.name}_int4", packed),
                add_tensor(module, f"{source.name}_scales", scales),
            ),
        )
