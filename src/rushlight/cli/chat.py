"""`rushlight chat`. Replies go to standard output, and everything else to standard error."""

import io
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from rushlight import llm
from rushlight.cli.printing import say_json
from rushlight.cli.progress import loading
from rushlight.errors import InputError, plain
from rushlight.system import END_OF_INPUT

# Control characters but for tab and newline, and those that reorder the text around them.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# The bytes that did not decode, and the zeros of UTF-16.
_NOT_UTF8 = re.compile("[\udc80-\udcff\x00]")
_ROOM_FOR_A_REPLY = 256
_ENDINGS = {
    "max_tokens": "stopped at --max-tokens",
    "context": "stopped because the context is full",
    None: "interrupted",
}


def chat(
    model: Path,
    prompt: str | None,
    system: str | None,
    parse_special: bool,
    tokenizer: Path | None,
    threads: int | None,
    data: Sequence[Path],
    as_json: bool,
    **options: Any,
) -> None:
    with loading():
        session = llm.load(model, threads, tokenizer, data)
    show = _reported if as_json else _shown
    conversation = _Conversation(session, system, parse_special, options, show)
    if prompt is not None:
        if conversation.answer(prompt).stop_reason is None:
            raise click.Abort
        return
    if sys.stdin is None:
        raise InputError("standard input is closed, so give a message with --prompt")
    for line in _typed_lines() if sys.stdin.isatty() else _piped_lines():
        if line.strip() == "/clear":
            conversation.turns.clear()
        elif line.strip():
            try:
                conversation.answer(line)
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                _note(f"error: {error}")
            except KeyboardInterrupt:  # It came just before a reply, or just after.
                _note("")


class _Conversation:
    def __init__(
        self,
        session: llm.Session,
        system: str | None,
        parse_special: bool,
        options: dict[str, Any],
        show: Callable[[llm.Reply], llm.Reply],
    ) -> None:
        self.session, self.options, self.show = session, options, show
        self.parse_special = parse_special
        self.opening = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, str]] = []
        self.has_template = bool(session.settings.templates)
        if not self.has_template:
            if self.opening:
                raise InputError("--system needs a chat template, and this model has none")
            _note("This model has no chat template, so it will continue each text that you give.")

    def answer(self, text: str) -> llm.Reply:
        if not text.strip():
            raise InputError("the prompt is empty")
        if not self.has_template:
            return self.show(self.session.generate(text, **self.options))
        asked = [*self.turns, {"role": "user", "content": text}]
        kept = self._fitting(asked)
        messages = [*self.opening, *kept]
        reply = self.session.chat(messages, parse_special=self.parse_special, **self.options)
        if dropped := len(asked) - len(kept):
            _note(f"The context is full, so the oldest {dropped} messages are forgotten.")
        if self.show(reply).text:
            self.turns = [*kept, {"role": "assistant", "content": reply.text}]
        return reply

    def _fitting(self, turns: list[dict[str, str]]) -> list[dict[str, str]]:
        """The latest turns that leave room for a reply."""
        context = self.session.context
        room = min(self.options["max_tokens"] or _ROOM_FOR_A_REPLY, context // 4)
        while turns[2:] and self._length(turns) + room > context:
            turns = turns[2:]
        return turns

    def _length(self, turns: list[dict[str, str]]) -> int:
        return len(self.session.chat_tokens([*self.opening, *turns], None, self.parse_special))


def _shown(reply: llm.Reply) -> llm.Reply:
    with suppress(KeyboardInterrupt):
        for piece in reply:
            click.echo(_ACTIVE.sub(lambda found: plain(found[0]), piece), nl=False)
    click.echo()
    read = len(reply.prompt_tokens) - reply.cached_tokens
    parts = [_ENDINGS[reply.stop_reason]] if reply.stop_reason in _ENDINGS else []
    if reply.tokens:
        parts.append(f"prompt: {read} tokens, {read / reply.prefill_seconds:.0f} tokens/s")
    if (count := len(reply.tokens)) > 1:
        parts.append(f"reply: {count} tokens, {(count - 1) / reply.decode_seconds:.1f} tokens/s")
    _note(f"[{'; '.join(parts)}]")
    return reply


def _reported(reply: llm.Reply) -> llm.Reply:
    with suppress(KeyboardInterrupt):
        list(reply)
    counts = {"prompt": len(reply.prompt_tokens), "cached": reply.cached_tokens}
    say_json(
        {
            "text": reply.text,
            "stop_reason": reply.stop_reason,
            "tokens": counts | {"reply": len(reply.tokens)},
            "seconds": {"prefill": reply.prefill_seconds, "decode": reply.decode_seconds},
        }
    )
    return reply


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # It gives `input` editing and history.
    _note(f"Ctrl-C stops a reply, /clear starts a new conversation, and {END_OF_INPUT} leaves.")
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            _note("")
            _note(f"{END_OF_INPUT} leaves.")
        except UnicodeDecodeError as error:
            _note(f"error: {error}")
        except EOFError:
            return _note("")


def _piped_lines() -> Iterator[str]:
    lines = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "surrogateescape")
    for number, line in enumerate(lines, 1):
        if _NOT_UTF8.search(line):
            raise InputError(f"line {number} of standard input is not UTF-8 text; save it as that")
        yield line.rstrip("\n")


def _note(line: str) -> None:
    click.secho(plain(line), err=True, dim=True)
