"""How a language model is quantized, and the text that its weights are rounded on. Needs torch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers

from rushlight.errors import ExportError
from rushlight.llm.decoder import CHUNK, ROWS, sharing_weights
from rushlight.quantization import DynamicInt8Quantizer
from rushlight.quantization.int4 import GROUP

_EIGHT_BITS = "int8", "int8-dynamic"
_PASSAGES = 64
_PIECE = 1 << 14
"""Characters."""
_COMMON_TOKENS = 8000
"""Tokenizers number their tokens roughly from the commonest down."""


def scheme_for(quantize: Any, for_delegate: bool, has_texts: bool) -> Any:
    """What `rushlight.export` takes. Outliers rule out fixed ranges, and hurt those of rows."""
    if has_texts and quantize in (None, *_EIGHT_BITS):
        raise ExportError('Calibration text is for "int4". A language model in int8 needs none.')
    if quantize in _EIGHT_BITS:
        return "int8-dynamic" if for_delegate else DynamicInt8Quantizer(group=GROUP)
    return quantize


def samples(
    model: Any,
    tokenizer: Any,
    texts: Sequence[str] | None,
    context: int,
    progress: Callable[[str], None],
) -> Iterator[tuple[torch.Tensor, ...]]:
    """A `Decoder`'s inputs. Without `texts` the model writes its own, if a sample is asked for."""
    length = min(CHUNK, context)
    # Models that were trained with a first token, such as Gemma, misbehave without it.
    first = [each for each in tokenizer.encode("a")[:1] if each == tokenizer.bos_token_id]
    if texts is None:
        passages = _written_passages(model, first, length, progress)
    else:
        passages = _given_passages(tokenizer, texts, first, length)
    for passage in passages:
        rows = torch.linspace(len(passage) - 1, 0, min(ROWS, len(passage))).long()
        yield torch.tensor([passage]), torch.tensor([0]), rows


def _written_passages(
    model: Any, first: list[int], length: int, progress: Callable[[str], None]
) -> list[list[int]]:
    """Text drawn from the model's own distribution, each passage from one random token."""
    random = torch.Generator().manual_seed(0)
    common = min(_COMMON_TOKENS, len(model.get_input_embeddings().weight))
    openings = torch.randint(common, (_PASSAGES, 1), generator=random).tolist()
    tokens = new = torch.tensor([first + opening for opening in openings])
    model = sharing_weights(model).eval()
    cache = transformers.DynamicCache(config=model.config)
    with torch.inference_mode():
        while tokens.shape[1] < length:
            progress(f"Writing text to calibrate on: {tokens.shape[1] + 1} of {length}")
            logits = model(input_ids=new, cache=cache, use_cache=True, return_dict=True).logits
            # Many times quicker than torch.multinomial, which draws a number for every token.
            totals = logits[:, -1].float().softmax(-1).cumsum(-1)
            drawn = torch.rand(_PASSAGES, 1, generator=random) * totals[:, -1:]
            new = torch.searchsorted(totals, drawn).clamp_(max=totals.shape[1] - 1)
            tokens = torch.cat([tokens, new], 1)
    return tokens.tolist()


def _given_passages(
    tokenizer: Any, texts: Sequence[str], first: list[int], length: int
) -> list[list[int]]:
    """Passages from all over the texts."""
    whole = texts if isinstance(texts, str) else "\n\n".join(texts)
    if not whole.strip():
        raise ExportError("The calibration text is empty.")
    # Of a long text, only even pieces are tokenized.
    stride = max(len(whole) // _PASSAGES, _PIECE)
    kept = "".join(whole[start : start + _PIECE] for start in range(0, len(whole), stride))
    tokens = tokenizer.encode(kept, add_special_tokens=False, verbose=False)
    starts = range(0, len(tokens), step := length - len(first))
    count = min(len(starts), _PASSAGES)
    chosen = (starts[n * len(starts) // count] for n in range(count))
    return [first + tokens[start : start + step] for start in chosen]
