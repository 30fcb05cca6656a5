"""From messages to a prompt, as transformers' `apply_chat_template` makes it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from rushlight.errors import InputError
from rushlight.llm.settings import Settings
from rushlight.llm.templates.process import worker
from rushlight.llm.templates.request import Request
from rushlight.llm.templates.variables import REASONING, template_variables
from rushlight.llm.tokenizer import Tokenizer

_MOST_BYTES = 256 << 20
_MOST_SECONDS = 5.0
_ROLES = re.compile("system|user|assistant|tool")
# It ends in a space, to show whether the template trims.
_CONTINUE_HERE = "RUSHLIGHT_CONTINUES_HERE "


@dataclass(frozen=True)
class Prompt:
    text: str
    masked: str
    """The text, but with other characters in each control token that must stay text."""
    control: frozenset[str]


class Prompter:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        if not settings.templates:
            raise InputError("this model has no chat template; generate() continues a text")
        self._settings, self._added = settings, tokenizer.added
        named = set(settings.special_tokens.values())
        special = (text for text, is_special in self._added.items() if is_special or text in named)
        self._special = frozenset(filter(str.strip, special))

    def prompt(
        self,
        messages: Any,
        given: Mapping[str, Any],
        parse_special: bool,
        most_characters: int,
        too_long: Callable[[int], Exception],
    ) -> Prompt:
        variables = template_variables(messages, {**self._settings.special_tokens, **given})
        source = self._source(variables.pop("chat_template", None), variables["tools"])
        continued = variables.pop("continue_final_message", False)
        variables.setdefault("add_generation_prompt", not continued)
        if continued:
            _mark_end(variables, continued if isinstance(continued, str) else "content")
        none: frozenset[str] = frozenset()
        special, markup = (none, none) if parse_special else (self._special, self._markup(source))
        limits = most_characters, _MOST_BYTES, _MOST_SECONDS
        answer = worker.ask(Request(source, variables, special, markup, datetime.now(), *limits))
        if "length" in answer:
            raise too_long(answer["length"])
        end = _marked_end(answer["prompt"]) if continued else None
        return Prompt(answer["prompt"][:end], answer["masked"][:end], special | markup)

    def _source(self, chosen: Any, tools: Any) -> str:
        templates = self._settings.templates
        if isinstance(chosen, str):
            return templates.get(chosen, chosen)
        name = "tool_use" if tools is not None and "tool_use" in templates else "default"
        if name not in templates:
            raise InputError(
                f"this model has no default chat template, only {', '.join(sorted(templates))}; "
                'name one with variables={"chat_template": ...}'
            )
        return templates[name]

    def _markup(self, source: str) -> frozenset[str]:
        """Some models open a turn or a tool's result with tokens that are not marked special."""

        def is_written(text: str) -> bool:
            # A template may build one around a role, as in `'<|' + role + '|>'`.
            return bool(text.strip()) and all(part in source for part in _ROLES.split(text))

        written = filter(is_written, self._added)
        return frozenset(written) - self._special


def _mark_end(variables: dict[str, Any], field: str) -> None:
    """Put a mark after the last message's text, where the prompt is to end."""
    if variables["add_generation_prompt"]:
        raise InputError("continue_final_message and add_generation_prompt exclude each other")
    last = variables["messages"][-1]
    content = last.get(field)
    if isinstance(content, str):
        for name in REASONING if field in REASONING else [field]:
            if last.get(name) == content:
                last[name] += _CONTINUE_HERE
        return
    for part in reversed(content) if isinstance(content, list | tuple) else ():
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            part["text"] += _CONTINUE_HERE
            return
    raise InputError(f"the last message has no text in {field!r} to continue")


def _marked_end(text: str) -> int:
    before, mark, after = text.rpartition(_CONTINUE_HERE.strip())
    if not mark:
        raise InputError("the chat template leaves out the text that is to be continued")
    return len(before if after.startswith(" ") else before.rstrip())
