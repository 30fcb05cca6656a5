"""Text as it is generated."""

import time
from collections.abc import Callable, Collection, Iterator
from typing import Literal, Self

from rushlight.llm.tokenizer import TextStream


class Reply:
    """Iterate over it for pieces of text. The model runs only as they are asked for."""

    def __init__(
        self,
        prompt: list[int],
        next_token: Callable[[list[int]], tuple[int, int]],
        stream: TextStream,
        stop_tokens: Collection[int],
        max_tokens: int | None,
        context: int,
    ) -> None:
        self.prompt_tokens = prompt
        self.tokens: list[int] = []
        """Those generated so far, with any stop token."""
        self.text = ""
        """The pieces so far."""
        self.stop_reason: Literal["stop", "max_tokens", "context"] | None = None
        self.cached_tokens = 0
        """How many of the prompt's tokens were in the cache already."""
        self.prefill_seconds = self.decode_seconds = 0.0
        """The time to choose the first token, and all the others."""
        self._next_token, self._stream, self._stop_tokens = next_token, stream, stop_tokens
        self._max_tokens, self._context = max_tokens, context
        self._pieces = filter(None, self._generate())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        piece = next(self._pieces)
        self.text += piece
        return piece

    def _generate(self) -> Iterator[str]:
        sequence = list(self.prompt_tokens)
        while self.stop_reason is None:
            if len(self.tokens) == self._max_tokens:
                self.stop_reason = "max_tokens"
            elif len(sequence) > self._context:
                self.stop_reason = "context"
            elif (token := self._step(sequence)) in self._stop_tokens:
                self.stop_reason = "stop"
            else:
                sequence.append(token)
                yield self._stream.add(token)
        # A character that a limit cut short is left out.
        rest = self._stream.rest()
        yield rest if self.stop_reason == "stop" else rest.rstrip("\N{REPLACEMENT CHARACTER}")

    def _step(self, sequence: list[int]) -> int:
        began = time.perf_counter()
        token, cached = self._next_token(sequence)
        if self.tokens:
            self.decode_seconds += time.perf_counter() - began
        else:
            self.cached_tokens, self.prefill_seconds = cached, time.perf_counter() - began
        self.tokens.append(token)
        return token
