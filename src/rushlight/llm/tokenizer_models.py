"""The two formats that go by the name `tokenizer.model`."""

import base64
import re
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from rushlight.errors import FormatError, UnsupportedError, needs_extra

# A tiktoken file holds neither of these. They are Llama 3's, as in ExecuTorch.
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3_SPECIAL = {
    "<|begin_of_text|>": 0,
    "<|end_of_text|>": 1,
    "<|finetune_right_pad_id|>": 4,
    "<|start_header_id|>": 6,
    "<|end_header_id|>": 7,
    "<|eom_id|>": 8,
    "<|eot_id|>": 9,
    "<|python_tag|>": 10,
}
_LLAMA_3_RESERVED = 256


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        advice = needs_extra("this tokenizer", name, "tokenizers")
        raise UnsupportedError(f"{advice}, or give the model's tokenizer.json") from None


class TiktokenTokenizer:
    """Lines of a token's bytes in base 64 and its number."""

    def __init__(self, definition: bytes, name: str) -> None:
        tiktoken = _library("tiktoken")
        try:
            lines = (line.split() for line in definition.decode("utf-8-sig").splitlines())
            ranks = {base64.b64decode(text): int(rank) for text, rank in filter(None, lines)}
        except ValueError as error:
            raise FormatError(f"{name} is damaged: {error}") from None
        self._ordinary = len(ranks)
        # The library would panic on these.
        has_bytes = all(bytes([byte]) in ranks for byte in range(256))
        if not has_bytes or sorted(ranks.values()) != list(range(len(ranks))):
            raise FormatError(f"{name} is damaged: some tokens are missing or repeated")
        self.size = len(ranks) + _LLAMA_3_RESERVED
        self.special = {text: len(ranks) + n for text, n in _LLAMA_3_SPECIAL.items()}
        self._encoding = tiktoken.Encoding(
            name, pat_str=_LLAMA_3_WORDS, mergeable_ranks=ranks, special_tokens=self.special
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        opening = [self.special["<|begin_of_text|>"]] if add_special_tokens else []
        return opening + self._encoding.encode(text, allowed_special="all")

    def decode(self, tokens: Sequence[int]) -> str:
        return self._encoding.decode([token for token in tokens if token < self._ordinary])


class SentencePieceTokenizer:
    def __init__(self, definition: bytes, name: str, added: Mapping[str, int]) -> None:
        self._model = model = _library("sentencepiece").SentencePieceProcessor()
        try:
            model.LoadFromSerializedProto(definition)
        except RuntimeError:
            raise FormatError(f"{name} is a damaged SentencePiece model") from None
        silent = (n for n in range(len(model)) if model.is_control(n) or model.is_unknown(n))
        self.special = {model.id_to_piece(n): n for n in silent}
        self.special |= {text: n for text, n in added.items() if text and n >= len(model)}
        self.size = len(model)
        self._silent = set(self.special.values())
        longest_first = sorted(self.special, key=len, reverse=True)
        self._spelled = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        opening = self._model.bos_id()
        tokens = [opening] if add_special_tokens and opening >= 0 else []
        for part in self._spelled.split(text):
            tokens += [self.special[part]] if part in self.special else self._model.encode(part)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self._model.decode([n for n in tokens if n < self.size and n not in self._silent])
