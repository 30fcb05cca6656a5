"""A causal model of transformers as one method whose cache is state. Needs torch."""

import copy
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from transformers.pytorch_utils import Conv1D

from rushlight.errors import ExportError
from rushlight.exir import tracing
from rushlight.llm.attention import ATTENTION, LayerCache, Step

CHUNK = 128
"""The most tokens in one call."""
ROWS = 32
"""The most rows of logits from one call."""
TRIAL = 8
"""How many tokens a model is tried on."""
_HEADROOM = 16


class Decoder(torch.nn.Module):
    """Shares the model's weights, and leaves the model as it was."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.context, self.chunk, self.rows = context, min(CHUNK, context), min(ROWS, context)
        self.model = sharing_weights(model).eval()
        _replace_conv1d(self.model)
        _fix_rotary_frequencies(self.model)
        self.model.set_attn_implementation(ATTENTION)
        probe = Probe(self.model)
        self.windows = probe.windows
        self._shapes = [
            [[*shape[:2], context, shape[3]] for shape in probe.shapes[layer]]
            for layer in range(len(probe.shapes))
        ]
        self.clear_cache([torch.float32] * len(self._shapes))

    def clear_cache(self, dtypes: list[torch.dtype]) -> None:
        layers = zip(self._shapes, dtypes, strict=True)
        self.cache = torch.nn.ModuleList(LayerCache(k, v, dtype) for (k, v), dtype in layers)

    def narrow_cache(self) -> None:
        """Clear the cache, and make it float16 in each layer where that suits what it held."""
        suited = (all(map(_suits_float16, layer.buffers())) for layer in self.cache)
        self.clear_cache([torch.float16 if each else torch.float32 for each in suited])

    def forward(self, tokens: torch.Tensor, start: torch.Tensor, rows: torch.Tensor) -> Any:
        """Logits [1, m, vocabulary] after tokens[0, rows], which follow `start` cached tokens."""
        step = Step(self.cache, start, tokens.shape[1], self.context)
        return _logits(self.model, tokens, step, rows)

    def trace(self) -> ExportedProgram:
        # Tracing takes an example's size of 1, or two equal sizes, to be more than chance.
        example = torch.zeros(1, 3, dtype=torch.int64), torch.tensor([0]), torch.tensor([0, 1])
        n, m = Dim("n", min=1, max=self.chunk), Dim("m", min=1, max=self.rows)
        return tracing.capture(self, example, None, ({1: n}, None, {0: m}))


class Probe:
    """Runs one token through a model, to learn what each layer asks of its cache."""

    def __init__(self, model: Any) -> None:
        self.positions = torch.tensor([0])
        self.shapes: dict[int, tuple[torch.Size, torch.Size]] = {}
        self.windows: list[int | None] = []
        with torch.no_grad():
            _logits(model, self.positions[None], self, self.positions)
        if not self.shapes or not self.windows:
            raise ExportError("its layers do not use transformers' cache and attention interface")

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0

    def update(self, keys: Any, values: Any, layer_idx: int, *_: Any, **__: Any) -> Any:
        self.shapes[layer_idx] = keys.shape, values.shape
        return keys, values

    def visible(self, window: int | None) -> torch.Tensor:
        self.windows.append(window)
        return torch.tensor([[True]])


def _suits_float16(cached: torch.Tensor) -> bool:
    """With room to spare, since other texts give other values."""
    peak, limits = float(cached[:, :, :TRIAL].abs().max()), torch.finfo(torch.float16)
    return limits.smallest_normal * _HEADROOM <= peak <= limits.max / _HEADROOM


def _logits(model: Any, tokens: torch.Tensor, step: Step | Probe, rows: torch.Tensor) -> Any:
    return model(
        input_ids=tokens,
        position_ids=step.positions[None],
        cache=step,
        use_cache=True,
        logits_to_keep=rows,
        return_dict=True,
        visible=step.visible,
    ).logits


def sharing_weights(model: Any) -> Any:
    """A copy whose modules and configuration can be changed freely."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def _replace_conv1d(model: torch.nn.Module) -> None:
    """GPT-2's layers are linear ones with transposed weights, which no quantizer knows."""
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = torch.nn.Linear(module.nx, module.nf, device="meta")
            linear.weight = torch.nn.Parameter(module.weight.detach().T.contiguous())
            linear.bias = module.bias
            model.set_submodule(name, linear)


def _fix_rotary_frequencies(model: torch.nn.Module) -> None:
    """Some kinds change their frequencies past a length, which the context stays within."""
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if isinstance(kind, str | dict):
            fixed: Any = "default" if isinstance(kind, str) else dict.fromkeys(kind, "default")
            module.rope_type = fixed
