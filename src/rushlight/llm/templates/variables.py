"""From a caller's messages and tools to the plain data that transformers gives a template."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from rushlight.errors import InputError
from rushlight.llm.templates.tools import schema_of

REASONING = ("reasoning_content", "thinking", "reasoning")
"""Templates and clients differ on the name of this field. The first that a message has counts."""


def template_variables(messages: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    variables = {"tools": None, "documents": None, **given}
    if variables["tools"] is not None:
        variables["tools"] = [_tool(each) for each in _listed(variables["tools"], "tools")]
    try:
        return _plain(variables) | {"messages": _messages(_plain(messages))}
    except RecursionError:
        raise InputError("the messages or variables hold themselves, or nest too deeply") from None


def _listed(items: Any, name: str) -> list[Any]:
    if isinstance(items, str | Mapping) or not hasattr(items, "__iter__"):
        raise InputError(f"{name} must be a list, not {items!r:.60}")
    return list(items)


def _tool(tool: Any) -> Any:
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        return schema_of(tool)
    if not isinstance(tool, Mapping):
        raise InputError(f"a tool must be a JSON schema or a function, not {tool!r:.60}")
    return tool


def _messages(messages: Any) -> list[dict[str, Any]]:
    if not (isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))):
        raise InputError(
            'messages must be a list of one or more like {"role": "user", "content": "Hello"}'
        )
    return [_message(each) for each in messages]


def _is_message(message: Any) -> bool:
    """Its fields are the template's to judge, unless it plainly lacks the text."""
    return isinstance(message, dict) and message not in ({}, {"role": "user"})


def _message(given: dict[str, Any]) -> dict[str, Any]:
    message = {name: value for name, value in given.items() if value is not None}
    for name in REASONING:
        if name in message:
            return {"thinking": message[name]} | message | {"reasoning_content": message[name]}
    return message


def _plain(value: Any) -> Any:
    """Other objects, such as pictures, have methods that a template must not reach."""
    match value:
        case None | bool():
            return value
        case str():
            return str.__str__(value)  # `str` would give an enum's name.
        case int():
            return int.__int__(value)
        case float():
            return float.__float__(value)
        case np.generic():
            return _plain(value.item())
        case Mapping():
            return {_plain(key): _plain(item) for key, item in value.items()}
        case list():
            return [_plain(item) for item in value]
        case tuple():
            return tuple(_plain(item) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: _plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if callable(getattr(value, "model_dump", None)):  # pydantic's, as from the `openai` client
        return _plain(value.model_dump())
    return f"<{type(value).__name__}>"
