"""Rushlight's int8 quantization behind the interface of ExecuTorch's `XNNPACKQuantizer`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, Self

import torch
from torch.fx import GraphModule, Node
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import QuantizationConfig, QuantizationSpec

from rushlight.errors import UnsupportedError
from rushlight.exir import graphs
from rushlight.exir.traits import SELECTING
from rushlight.quantization import mutations, regions
from rushlight.quantization.layers import (
    CONVOLUTIONS,
    EMBEDDING,
    LINEAR,
    RESCALING,
    TRANSPOSED,
    is_within,
)
from rushlight.quantization.quantizers import LayerQuantizer, by_source, objection_to_groups

__all__ = ["QuantizationConfig", "XNNPACKQuantizer", "get_symmetric_quantization_config"]

type Config = QuantizationConfig | None

_LEAST_SCALE = 2**-12  # ExecuTorch's, so that both choose the same scales
_OPERATORS = {LINEAR, *CONVOLUTIONS, *RESCALING, *SELECTING}


def get_symmetric_quantization_config(
    is_per_channel: bool = False,
    is_qat: bool = False,
    is_dynamic: bool = False,
    act_qmin: int = -128,
    act_qmax: int = 127,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
) -> QuantizationConfig:
    """Symmetric int8 weights, and int8 activations with a zero point."""
    inputs = _activation_spec(is_qat, is_dynamic, act_qmin, act_qmax)
    weights = _weight_spec(is_qat, is_per_channel, weight_qmin, weight_qmax)
    return QuantizationConfig(inputs, None if is_dynamic else inputs, weights, None, is_qat)


@cache  # Layers pass integers to each other only if their specs are the same.
def _activation_spec(learns: bool, dynamic: bool, least: int, greatest: int) -> QuantizationSpec:
    options: dict[str, Any] = {"eps": _LEAST_SCALE}
    observer: Any = pt2e.PlaceholderObserver if dynamic else pt2e.HistogramObserver
    if learns and dynamic:
        observer = pt2e.FakeQuantize
        options["observer"] = pt2e.MovingAverageMinMaxObserver.with_args(averaging_constant=1)
    elif learns:
        observer = pt2e.FusedMovingAvgObsFakeQuantize
    observer, scheme = observer.with_args(**options), torch.per_tensor_affine
    return QuantizationSpec(torch.int8, observer, least, greatest, scheme, is_dynamic=dynamic)


def _weight_spec(learns: bool, by_channel: bool, least: int, greatest: int) -> QuantizationSpec:
    observer: Any = pt2e.PerChannelMinMaxObserver if by_channel else pt2e.MinMaxObserver
    options: dict[str, Any] = {"eps": _LEAST_SCALE}
    if learns:
        observer = pt2e.FusedMovingAvgObsFakeQuantize
        if by_channel:
            options["observer"] = pt2e.MovingAveragePerChannelMinMaxObserver
    scheme = torch.per_channel_symmetric if by_channel else torch.per_tensor_symmetric
    observer = observer.with_args(**options)
    return QuantizationSpec(torch.int8, observer, least, greatest, scheme, ch_axis=0)


class XNNPACKQuantizer(LayerQuantizer):
    """Quantizes linear and convolution layers, and the simple operators that follow them.

    A node takes the config of its module's name, or else of its module's type, of its operator, or
    the global one. A config of None leaves it in float.
    """

    def __init__(self) -> None:
        super().__init__()
        self.global_config: Config = None
        self.operator_type_config: dict[Any, Config] = {}
        self.module_type_config: dict[type, Config] = {}
        self.module_name_config: dict[str, Config] = {}
        self.filter_fn: Callable[[Node], bool] | None = None
        self._changing: set[Node] = set()

    def set_global(self, quantization_config: Config) -> Self:
        self.global_config = _checked(quantization_config)
        return self

    def set_operator_type(self, operator_type: Any, quantization_config: Config) -> Self:
        known = any(operator_type in (each, each.overloadpacket) for each in _OPERATORS)
        if quantization_config and not known:
            raise UnsupportedError(f"XNNPACKQuantizer cannot quantize {operator_type}.")
        self.operator_type_config[operator_type] = _checked(quantization_config)
        return self

    def set_module_type(self, module_type: type, quantization_config: Config) -> Self:
        self.module_type_config[module_type] = _checked(quantization_config)
        return self

    def set_module_name(self, module_name: str, quantization_config: Config) -> Self:
        self.module_name_config[module_name] = _checked(quantization_config)
        return self

    def set_filter_function(self, filter_fn: Callable[[Node], bool]) -> Self:
        self.filter_fn = filter_fn
        return self

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        mutations.rename_private_changes(model.graph)
        model.recompile()
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        self._changing = mutations.changed_later(model.graph)
        try:
            return super().annotate(model)
        finally:
            self._changing = set()

    def objection_to_kind(self, layer: Node) -> str | None:
        if self._meets_change(layer):
            return "its input or its result is changed in place"
        if layer.target is EMBEDDING or not (config := self._config_of(layer)):
            return "XNNPACKQuantizer has no config for it"
        if config.input_activation.is_dynamic and not _takes_dynamic_input(layer):
            return "only linear layers and plain 2-D convolutions take dynamic ranges"
        return objection_to_groups(layer)

    def weight_spec(self, layer: Node) -> QuantizationSpec:
        config = self._config_of(layer)
        assert config is not None
        return replace(config.weight, ch_axis=1) if layer.target in TRANSPOSED else config.weight

    def activations(self, module: GraphModule, layers: list[Node]) -> list[Any]:
        specs = {node: self._input_spec(node) for node in module.graph.nodes}
        pairs: list[Any] = []
        for spec in dict.fromkeys(specs[layer] for layer in layers):
            own = {node for node in specs if specs[node] == spec}
            own_layers = [layer for layer in layers if layer in own]
            if spec.is_dynamic:
                groups = by_source([(each.all_input_nodes[0], each) for each in own_layers])
            else:
                groups = regions.integer_places(
                    module.graph, set(own_layers), own.__contains__, closed=True
                )
            pairs += [(spec, group) for group in groups]
        return pairs

    def _input_spec(self, node: Node) -> Any:
        if node.op != "call_function" or self._meets_change(node):
            return None
        config = None if is_within(node, self.keep_float) else self._config_of(node)
        return config and config.input_activation

    def _meets_change(self, node: Node) -> bool:
        """A quantized tensor is a copy, which would miss a later change to the original."""
        return not self._changing.isdisjoint([node, *node.all_input_nodes])

    def _config_of(self, node: Node) -> Config:
        if self.filter_fn and not self.filter_fn(node):
            return None
        return next(self._configs_naming(node), self.global_config)

    def _configs_naming(self, node: Node) -> Iterator[Config]:
        for name, config in self.module_name_config.items():
            if is_within(node, [name]):
                yield config
        kinds = [kind for _, kind in node.meta.get("nn_module_stack", {}).values()]
        for kind, config in self.module_type_config.items():
            if f"{kind.__module__}.{kind.__qualname__}" in kinds:
                yield config
        for operator, config in self.operator_type_config.items():
            if operator in (node.target, getattr(node.target, "overloadpacket", None)):
                yield config


def _checked(config: Config) -> Config:
    if config is None:
        return None
    inputs = config.input_activation
    results = None if not inputs or inputs.is_dynamic else inputs
    if not inputs or not config.weight or config.bias or config.output_activation != results:
        raise UnsupportedError(
            "XNNPACKQuantizer needs a config with specs for inputs and weights and none for "
            "biases, whose results are like its inputs, or have no spec if those are dynamic."
        )
    return config


def _takes_dynamic_input(layer: Node) -> bool:
    is_2d = layer.target is torch.ops.aten.conv2d.default
    return layer.target is LINEAR or (is_2d and graphs.arguments_of(layer)["groups"] == 1)
