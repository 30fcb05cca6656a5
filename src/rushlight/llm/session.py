"""A loaded language model, and the tokens that its cache holds."""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from random import Random
from typing import TYPE_CHECKING, Any

import numpy as np

from rushlight.errors import InputError
from rushlight.llm.feeding import Feeder
from rushlight.llm.reply import Reply
from rushlight.llm.sampling import require_count
from rushlight.llm.settings import Settings
from rushlight.llm.tokenizer import TextStream, Tokenizer

if TYPE_CHECKING:
    from rushlight.llm.template import ChatTemplate

Messages = Sequence[Mapping[str, Any]]

# No tokenizer comes near this, so a longer text is refused before it is tokenized.
_MOST_CHARACTERS_PER_TOKEN = 256


class Session:
    """Every call is given its whole prompt, and computes only what the cache lacks of it."""

    def __init__(self, feeder: Feeder, tokenizer: Tokenizer, settings: Settings) -> None:
        self.feeder, self.tokenizer, self.settings = feeder, tokenizer, settings
        self.context = feeder.context
        self._cached: list[int] = []
        self._turn = threading.Lock()

    def generate(
        self,
        prompt: str | Sequence[int],
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
    ) -> Reply:
        """Continue a text, or token ids. Options that are left out take the model's defaults."""
        if isinstance(prompt, str):
            prompt = self._encode(prompt, add_special_tokens=True) if prompt else []
        tokens = self._checked(prompt)
        options = max_tokens, temperature, top_k, top_p, seed, repetition_penalty
        return self._reply(tokens, TextStream(self.tokenizer, after=tokens), *options)

    def chat(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Reply to messages such as {"role": "user", "content": "Hello"}.

        `variables` are for the chat template, such as `tools` or `enable_thinking`.
        """
        tokens = self._checked(self.chat_tokens(messages, variables))
        options = max_tokens, temperature, top_k, top_p, seed, repetition_penalty
        return self._reply(tokens, TextStream(self.tokenizer), *options)

    def chat_tokens(
        self, messages: Messages, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The prompt that `chat` would make of these messages."""
        if not (
            isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))
        ):
            raise InputError(
                'messages must be a list of one or more like {"role": "user", "content": "Hello"}'
            )
        given = {"messages": messages, "add_generation_prompt": True, **(variables or {})}
        defaults = {"tools": None, "documents": None, **self.settings.special_tokens}
        return self._encode(self._template.render(defaults | given), add_special_tokens=False)

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """float32 [tokens, vocabulary]. Each row scores the token that follows its own."""
        tokens = self._checked(token_ids)
        with self._turn:
            return self._feed(tokens, 0, all_rows=True)

    @cached_property
    def _template(self) -> "ChatTemplate":
        if self.settings.chat_template is None:
            raise InputError("this model has no chat template; generate() continues a text")
        from rushlight.llm.template import ChatTemplate  # Jinja is slow to import.

        return ChatTemplate(self.settings.chat_template)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self.context * _MOST_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text):,} characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error}") from None
        return self.tokenizer.encode(text, add_special_tokens)

    def _checked(self, token_ids: Any) -> list[int]:
        tokens = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        listed = isinstance(tokens, list | tuple | range)
        if not listed or not all(isinstance(token, int | np.integer) for token in tokens):
            raise InputError(f"token ids must be a flat list of integers, not {token_ids!r:.60}")
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) > self.context:
            raise self._too_long(f"{len(tokens):,} tokens")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.feeder.vocabulary:
                raise InputError(
                    f"there is no token {token}: the model has {self.feeder.vocabulary:,}"
                )
        return [int(token) for token in tokens]

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"the prompt has {size}, and the model's context holds {self.context:,} tokens; "
            "shorten it, or export the model with a larger context"
        )

    def _reply(
        self,
        prompt: list[int],
        stream: TextStream,
        max_tokens: int | None,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        penalty: float | None,
    ) -> Reply:
        for name, count in (("max_tokens", max_tokens), ("seed", seed)):
            if count is not None:
                require_count(name, count)
        sampling = self.settings.sampling.changed(
            temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=penalty
        )
        random = Random(None if seed is None else int(seed))

        def next_token(tokens: list[int]) -> tuple[int, int]:
            # Another reply may have used the cache since this one's last token.
            with self._turn:
                cached = min(_common_length(self._cached, tokens), len(tokens) - 1)
                logits = self._feed(tokens[cached:], cached)[-1]
            return sampling.choose(logits, tokens, random), cached

        stops = self.settings.stop_tokens
        return Reply(prompt, next_token, stream, stops, max_tokens, self.context)

    def _feed(self, tokens: list[int], start: int, all_rows: bool = False) -> np.ndarray:
        del self._cached[start:]  # First, so that the record stays true if the call is interrupted.
        logits = self.feeder.feed(tokens, start, all_rows)
        self._cached += tokens
        return logits


def _is_message(message: Any) -> bool:
    """Content that is a list or None, as with calls of tools, is the template's to judge."""
    return (
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or "tool_calls" in message)
    )


def _common_length(a: list[int], b: list[int]) -> int:
    if a == b[: len(a)]:
        return len(a)
    pairs = enumerate(zip(a, b, strict=False))
    return next((place for place, (x, y) in pairs if x != y), len(b))
