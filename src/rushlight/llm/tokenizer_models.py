"""The two formats that go by the name `tokenizer.model`."""

import base64
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rushlight.errors import FormatError
from rushlight.lazy import require
from rushlight.llm.spelling import any_of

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
_TAG = re.compile(r"<.+>|\[.+\]")


class AddedToken(NamedTuple):
    id: int
    text: str
    is_special: bool


def _library(name: str) -> Any:
    return require(name, "a tokenizer.model, unlike a tokenizer.json,", "tokenizers")


def _parts(
    text: str, masked: str, spelled: re.Pattern[str], control: frozenset[str]
) -> Iterator[tuple[str, str]]:
    """Each stretch of ordinary text, with the spelled token that ends it, or "" for the last."""
    done = 0
    for found in spelled.finditer(text):
        if found[0] not in control or masked.startswith(found[0], found.start()):
            yield text[done : found.start()], found[0]
            done = found.end()
    yield text[done:], ""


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
        self.added = dict.fromkeys(self.special, True)
        self._spelled = any_of(frozenset(self.special))
        self._encoding = tiktoken.Encoding(
            name, pat_str=_LLAMA_3_WORDS, mergeable_ranks=ranks, special_tokens=self.special
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        opening = [self.special["<|begin_of_text|>"]] if add_special_tokens else []
        return opening + self._encoding.encode(text, allowed_special="all")

    def encode_masked(self, text: str, masked: str, control: frozenset[str]) -> list[int]:
        tokens = []
        for ordinary, spelling in _parts(text, masked, self._spelled, control):
            tokens += self._encoding.encode_ordinary(ordinary)
            tokens += [self.special[spelling]] if spelling else []
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self._encoding.decode([token for token in tokens if token < self._ordinary])


class SentencePieceTokenizer:
    def __init__(self, definition: bytes, name: str, added: Sequence[AddedToken]) -> None:
        self._model = model = _library("sentencepiece").SentencePieceProcessor()
        try:
            model.LoadFromSerializedProto(definition)
        except RuntimeError:
            raise FormatError(f"{name} is a damaged SentencePiece model") from None
        silent = (n for n in range(len(model)) if model.is_control(n) or model.is_unknown(n))
        self.special = {model.id_to_piece(n): n for n in silent}
        self.special |= {each.text: each.id for each in added if each.id >= len(model)}
        self.size = len(model)
        self._silent = set(self.special.values())
        self._spelled = any_of(frozenset(self.special))
        # The library itself matches "user-defined" pieces, such as Gemma's turns. They score 0.
        unscored = (n for n in range(len(model)) if not model.get_score(n) and not model.is_byte(n))
        self.added = dict.fromkeys(filter(_TAG.fullmatch, map(model.id_to_piece, unscored)), False)
        self.added |= {each.text: each.is_special for each in added}
        self.added |= {text: True for text, n in self.special.items() if n < len(model)}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        opening = self._model.bos_id()
        tokens = [opening] if add_special_tokens and opening >= 0 else []
        return tokens + self.encode_masked(text, text, frozenset())

    def encode_masked(self, text: str, masked: str, control: frozenset[str]) -> list[int]:
        pieces = {self._model.piece_to_id(each): each for each in control - self.special.keys()}
        pieces.pop(self._model.unk_id(), None)
        tokens, done = [], 0
        for ordinary, spelling in _parts(text, masked, self._spelled, control):
            tokens += self._encode_stretch(ordinary, masked[done : done + len(ordinary)], pieces)
            tokens += [self.special[spelling]] if spelling else []
            done += len(ordinary) + len(spelling)
        return tokens

    def _encode_stretch(self, text: str, masked: str, pieces: dict[int, str]) -> list[int]:
        """The library gives control `pieces` wherever it finds them, so some are taken apart."""
        is_own, done = [], 0
        for found in any_of(frozenset(pieces.values())).finditer(masked):
            between = self._model.encode(text[done : found.start()])
            is_own += [False for token in between if token in pieces] + [True]
            done = found.end()
        verdicts, tokens = iter(is_own), []
        for token in self._model.encode(text):
            if token in pieces and not next(verdicts, False):
                tokens += [n for character in pieces[token] for n in self._character(character)]
            else:
                tokens.append(token)
        return tokens

    def _character(self, character: str) -> list[int]:
        """Its piece, or else its bytes', without the space that `encode` puts first."""
        number, unknown = self._model.piece_to_id, self._model.unk_id()
        if number(character) != unknown:
            return [number(character)]
        return [number(f"<0x{byte:02X}>") for byte in character.encode()]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._model.decode([n for n in tokens if n < self.size and n not in self._silent])
