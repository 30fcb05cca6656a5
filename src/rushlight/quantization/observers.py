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

from rushlight.quantization.feedback import Feedback
from rushlight.quantization.int4 import quantize_int4
from rushlight.quantization.int8 import quantize_int8
from rushlight.quantization.unlifting import add_tensor, tensor_of

decomposed = torch.ops.quantized_decomposed

_TRIAL_SHARES = np.geomspace(1, 1 / 16, 48)

Chosen = dict[Hashable, tuple[torch.Tensor, torch.Tensor]]
"""Packed int4 values and their scales, by the contents of the float weight."""


def observer_at(module: GraphModule, node: Node) -> Any:
    called = module.get_submodule(str(node.target)) if node.op == "call_module" else None
    return called if isinstance(called, ObserverBase | FakeQuantizeBase) else None


class RangeObserver(MinMaxObserver):
    """Chooses the range with the least squared error, from rounding and clipping together."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # A bin for each value of a float's upper half: no range need be known in advance.
        self._counts = np.zeros(1 << 16, np.int64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel():
            values = x.detach().float().reshape(-1).numpy()
            self._counts += np.bincount(values.view(np.uint32) >> 16, minlength=1 << 16)
        return super().forward(x)

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        bins = np.flatnonzero(self._counts)
        values = (bins.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
        # Zero is always exact, and no range can hold the infinities of a mask.
        measured = np.isfinite(values) & (values != 0)
        values, counts = values[measured], self._counts[bins][measured]
        lows = self._trial_limits(-values, -float(self.min_val))
        highs = self._trial_limits(values, float(self.max_val))
        below = np.maximum(-values - lows[:, None], 0) ** 2 @ counts
        above = np.maximum(values - highs[:, None], 0) ** 2 @ counts
        steps = (lows[:, None] + highs) / (self.quant_max - self.quant_min)
        errors = counts.sum() * steps**2 / 12 + below[:, None] + above
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        limits = torch.tensor([-lows[low], highs[high]], dtype=torch.float32)
        return self._calculate_qparams(*limits)

    @staticmethod
    def _trial_limits(values: np.ndarray, greatest: float) -> np.ndarray:
        reach = greatest if np.isfinite(greatest) else values.max(initial=0)
        return max(reach, 0) * _TRIAL_SHARES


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
