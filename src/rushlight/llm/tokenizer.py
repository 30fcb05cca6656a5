"""Between text and tokens."""

import base64
import zlib
from collections.abc import Sequence
from typing import Protocol, Self

import tokenizers

from rushlight.errors import FormatError

_LARGEST_DEFINITION = 256 << 20
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LOOK_BACK = 8


class Tokenizer(Protocol):
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Special tokens spelled in the text are recognised. The flag adds the opening one."""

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

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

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
