"""Between text and tokens."""

import base64
import secrets
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Protocol, Self

import tokenizers

from rushlight.errors import FormatError

_LARGEST_DEFINITION = 256 << 20
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LOOK_BACK = 8


class Tokenizer(Protocol):
    @property
    def added(self) -> Mapping[str, bool]:
        """Each token that is matched wherever it is spelled, and whether it is special."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Special tokens spelled in the text are recognised. The flag adds the opening one."""

    def encode_masked(self, text: str, masked: str, control: frozenset[str]) -> list[int]:
        """Added tokens among `control` count only where `masked` spells them too."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special or unknown tokens, and with U+FFFD for part of a character."""


class JsonTokenizer:
    """The contents of a Hugging Face `tokenizer.json`."""

    def __init__(self, definition: bytes, name: str = "the model's tokenizer") -> None:
        try:
            self.backend = tokenizers.Tokenizer.from_buffer(definition)
        except Exception as error:  # The library has no class of its own.
            raise FormatError(f"{name} is damaged: {error}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self._aliased: dict[frozenset[str], _Aliased] = {}

    @cached_property
    def added(self) -> Mapping[str, bool]:
        tokens = self.backend.get_added_tokens_decoder().values()
        return {token.content: token.special for token in tokens}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_masked(self, text: str, masked: str, control: frozenset[str]) -> list[int]:
        encoding = self.backend.encode(text, add_special_tokens=False)
        own, any_forged = [], False
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if (spelling := self._spellings.get(token)) is not None and spelling in control:
                if (place := masked.find(spelling, start, end)) >= 0:
                    own.append((place, spelling))
                else:
                    any_forged |= _spells(self.backend, text[start:end], spelling)
        if not any_forged:
            return encoding.ids
        if control not in self._aliased:
            self._aliased[control] = _Aliased(self.backend, control)
        return self._aliased[control].encode(text, own)

    @cached_property
    def _spellings(self) -> dict[int, str]:
        return {n: token.content for n, token in self.backend.get_added_tokens_decoder().items()}

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(tokens)

    def packed(self) -> str:
        """As a file's property: compressed, since it would be several megabytes."""
        return base64.b64encode(zlib.compress(self.backend.to_str().encode(), 9)).decode()

    @classmethod
    def unpack(cls, packed: str) -> Self:
        try:
            data = base64.b64decode(packed)
            return cls(zlib.decompressobj().decompress(data, _LARGEST_DEFINITION))
        except (TypeError, ValueError, zlib.error) as error:
            raise FormatError(f"the model's tokenizer is damaged: {error}") from None


class _Aliased:
    """The same tokenizer, but its control tokens go by names that no text can guess."""

    def __init__(self, original: tokenizers.Tokenizer, control: frozenset[str]) -> None:
        self._backend = backend = tokenizers.Tokenizer(original.model)
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        self._aliases = {spelling: f"<{secrets.token_hex()}>" for spelling in control}
        added = original.get_added_tokens_decoder()
        self._control = {n: token.content for n, token in added.items() if token.content in control}
        for token in added.values():
            token.content = self._aliases.get(token.content, token.content)
        backend.add_tokens(list(added.values()))
        self._originals = {backend.token_to_id(token.content): n for n, token in added.items()}

    def encode(self, text: str, own: list[tuple[int, str]]) -> list[int]:
        """`own` has the place and spelling of each control token that counts."""
        pieces, done = [], 0
        for place, spelling in own:
            pieces += [text[done:place], self._aliases[spelling]]
            done = place + len(spelling)
        text = "".join(pieces) + text[done:]
        encoding, tokens = self._backend.encode(text, add_special_tokens=False), []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._originals:
                tokens.append(self._originals[token])
            elif token in self._control and _spells(
                self._backend, text[start:end], self._control[token]
            ):
                # The model's own vocabulary has it too, as a unigram model's does.
                parts = map(self._backend.model.tokenize, self._control[token])
                tokens += [each.id for part in parts for each in part]
            else:
                tokens.append(token)
        return tokens


def _spells(backend: tokenizers.Tokenizer, text: str, spelling: str) -> bool:
    """The unknown token also stands for text that does not spell it."""
    normalize = backend.normalizer.normalize_str if backend.normalizer else str
    return spelling in text or spelling in normalize(text) or normalize(spelling) in normalize(text)


class TextStream:
    """Decodes tokens as they come, holding back a character until all of its bytes are there."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._pending: list[int] = []
        # A token's text can depend on the one before: the first of a text loses its space.
        endings = (list(after[-count:]) for count in range(1, _LOOK_BACK + 1))
        self._shown = next((each for each in endings if _is_whole(self._decode(each))), [])

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._shown, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """What has been held back."""
        before, text = self._decode(self._shown), self._decode(self._shown + self._pending)
        return text[len(before) :] if text.startswith(before) else self._decode(self._pending)


def _is_whole(text: str) -> bool:
    return bool(text) and _INCOMPLETE not in text
