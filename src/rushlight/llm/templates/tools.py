"""A function as a tool: the JSON schema that transformers makes of its hints and docstring."""

import enum
import inspect
import json
import re
import typing
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

from rushlight.errors import InputError

Schema = dict[str, Any]

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_TYPES = _SCALARS | {list: "array", tuple: "array", dict: "object"}
_MEDIA = {"PIL.Image.Image": "image", "torch.Tensor": "audio"}  # By name, so as to import neither.

_ARGUMENT = re.compile(r"(?P<indent>[ \t]*)(?P<name>\w+)(?:[ \t]*\([^()]*\))?:(?P<text>.*)")
_CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


def schema_of(function: Callable[..., Any]) -> Schema:
    try:
        return {"type": "function", "function": _described(function)}
    except (NameError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot describe the tool {function.__name__}: {error}; give its JSON schema instead"
        ) from error


def _described(function: Callable[..., Any]) -> Schema:
    docstring = (inspect.getdoc(function) or "").strip()
    if not docstring:
        raise ValueError("it has no docstring")
    hints = typing.get_type_hints(function)
    described = {
        "name": function.__name__,
        "description": re.split("Args:|Returns:|Raises:", docstring)[0].strip(),
        "parameters": _parameters(function, hints, _argument_texts(docstring)),
    }
    with suppress(KeyError, TypeError):  # The model never writes a result, so it needs no schema.
        described["return"] = result = _schema(hints["return"])
        if (text := _section(docstring, "Returns", until="Raises:")) is not None:
            result["description"] = text.strip()
    return described


def _parameters(function: Any, hints: dict[str, Any], texts: dict[str, str]) -> Schema:
    parameters = dict(inspect.signature(function).parameters)
    first = next(iter(parameters), None)
    if first in ("self", "cls") and first not in hints:
        del parameters[first]
    for name in parameters:
        if name not in hints:
            raise ValueError(f"{name} has no type hint")
        if name not in texts:
            raise ValueError(f"{name} is not under Args: in its docstring")
    properties = {name: _property(hints[name], texts[name]) for name in hints if name in parameters}
    required = [name for name, each in parameters.items() if each.default is each.empty]
    schema = {"type": "object", "properties": properties}
    return schema | {"required": required} if required else schema


def _property(hint: Any, text: str) -> Schema:
    schema = _schema(hint)
    if found := _CHOICES.search(text):
        choices = json.loads(found[1])
        schema["enum"] = [each.strip() if isinstance(each, str) else each for each in choices]
        text = text[: found.start()].strip()
    return schema | {"description": text}


def _section(docstring: str, title: str, until: str) -> str | None:
    parts = re.split(rf"\n\s*{title}:\n", docstring, maxsplit=1)
    return re.split(until, parts[1])[0] if parts[1:] else None


def _argument_texts(docstring: str) -> dict[str, str]:
    """Google's style. A line continues an argument unless it names one, and is no deeper."""
    lines: dict[str, list[str]] = {}
    name = indent = None
    for line in (_section(docstring, "Args", until="Returns:|Raises:") or "").split("\n"):
        found = _ARGUMENT.match(line)
        if found and (indent is None or len(found["indent"]) <= indent):
            name, indent = found["name"], len(found["indent"])
            lines[name] = [found["text"]]
        elif name is not None:
            lines[name].append(line)
    return {name: " ".join(filter(None, map(str.strip, each))) for name, each in lines.items()}


def _schema(hint: Any) -> Schema:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Any:
        return {}
    if origin is typing.Union:
        return _union(arguments)
    if origin is Literal:
        return _choice(arguments)
    if isinstance(origin, enum.EnumType):
        return _choice([member.value for member in hint])
    if origin is list and arguments:
        return {"type": "array", "items": _schema(arguments[0])}
    if origin is dict and len(arguments) == 2:
        return {"type": "object", "additionalProperties": _schema(arguments[1])}
    if origin is tuple and arguments:
        if len(arguments) == 1 or ... in arguments:
            raise TypeError(f"{hint} should be a list")
        return {"type": "array", "prefixItems": [_schema(each) for each in arguments]}
    qualified = f"{getattr(origin, '__module__', '')}.{getattr(origin, '__name__', '')}"
    if name := _TYPES.get(origin) or _MEDIA.get(qualified):
        return {"type": name}
    raise TypeError(f"JSON has no type for {hint}")


def _union(members: Sequence[Any]) -> Schema:
    schemas = [_schema(each) for each in members if each is not type(None)]
    nullable = {"nullable": True} if len(schemas) < len(members) else {}
    if len(schemas) == 1:
        return schemas[0] | nullable
    if any(list(each) != ["type"] for each in schemas):
        return {"anyOf": schemas} | nullable
    return _typed(sorted(each["type"] for each in schemas)) | nullable


def _choice(values: Sequence[Any]) -> Schema:
    if not values or any(type(each) not in _SCALARS for each in values):
        raise TypeError(f"{list(values)} is not a choice of JSON values")
    return _typed([_SCALARS[type(each)] for each in values]) | {"enum": list(values)}


def _typed(names: list[str]) -> Schema:
    distinct = list(dict.fromkeys(names))
    return {"type": distinct if distinct[1:] else distinct[0]}
