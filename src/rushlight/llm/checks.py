"""Refusing the models that `Decoder` would get wrong. Needs torch."""

from typing import Any

import torch

from rushlight.errors import ExportError
from rushlight.llm.decoder import TRIAL, Decoder, sharing_weights

DEFAULT_CONTEXT = 4096
SHORTEST_CONTEXT = 4

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def chosen_context(config: Any, context: int | None) -> int:
    longest, reason = _longest_context(config)
    if context is None:
        return min(DEFAULT_CONTEXT, longest or DEFAULT_CONTEXT)
    if type(context) is not int or context < SHORTEST_CONTEXT:
        raise ExportError(f"the context must be {SHORTEST_CONTEXT} tokens or more, not {context!r}")
    if longest and context > longest:
        raise ExportError(f"the context can be at most {longest:,} tokens, {reason}")
    return context


def _longest_context(config: Any) -> tuple[int | None, str]:
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # Some models have a set for each type of layer.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            reason = "past which longrope changes the frequencies of keys that are already cached"
            return each["original_max_position_embeddings"], reason
    return getattr(config, "max_position_embeddings", None), "the model's own limit"


def check_configuration(config: Any) -> None:
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise ExportError(f"it has {' and '.join(sorted(others))} layers")
    if any(getattr(config, name, None) for name in _EXPERT_COUNTS):
        raise ExportError("it is a mixture of experts")
    if getattr(config, "use_bidirectional_attention", False):
        raise ExportError("its attention is bidirectional")


def check_windows(config: Any, decoder: Decoder) -> None:
    """A short trial cannot show a window that the model keeps only in its masks."""
    window, types = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    slides = window and window < decoder.context and (not types or "sliding_attention" in types)
    if slides and not any(decoder.windows):
        raise ExportError(f"its sliding window is hidden; give a context of at most {window}")


@torch.no_grad()
def check_answers(model: Any, decoder: Decoder) -> None:
    """Compare a few tokens, fed in two steps, with the model's ordinary forward."""
    count, size = min(TRIAL, decoder.context), model.get_input_embeddings().num_embeddings
    tokens = torch.randint(size, (1, count), generator=torch.Generator().manual_seed(0))
    reference = sharing_weights(model).eval()
    reference.set_attn_implementation("eager")  # The others may leave out a soft cap.
    expected = reference(input_ids=tokens, use_cache=False, return_dict=True).logits
    half = count // 2
    steps = [
        decoder(part, torch.tensor([start]), torch.arange(part.shape[1]))
        for start, part in ((0, tokens[:, :half]), (half, tokens[:, half:]))
    ]
    error = float((torch.cat(steps, 1) - expected).norm() / expected.norm())
    if not error < 1e-3:
        raise ExportError(f"with a cache, its logits differ from its own by {error:.1%}")
