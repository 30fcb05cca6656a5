"""The nesting of a method's arguments and results, as the file's tree specs give it."""

import json
import re
from collections import namedtuple
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from rushlight.compiler.artifact import Signature
from rushlight.errors import FormatError, InputError


@lru_cache(256)
def _named_tuple(*fields: str) -> type:
    """It pickles as a plain tuple, since no module holds its class."""

    class Result(namedtuple("Result", fields, rename=True)):  # type: ignore[misc]
        __slots__ = ()

        def __reduce__(self) -> tuple[Any, ...]:
            return tuple, (tuple(self),)

    return Result


class Tree(NamedTuple):
    kind: type | None
    """tuple, a named tuple, list or dict. None marks a leaf."""
    children: tuple[Tree, ...] = ()
    keys: tuple[Any, ...] = ()

    @property
    def leaves(self) -> int:
        return sum(child.leaves for child in self.children) if self.kind else 1

    def build(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        items = [child.build(leaves) for child in self.children]
        if self.kind is dict:
            return dict(zip(self.keys, items, strict=True))
        return items if self.kind is list else tuple.__new__(self.kind, items)

    def flatten(self, value: Any, name: str) -> list[Any]:
        if self.kind is None:
            return [value]
        if self.kind is dict:
            if not isinstance(value, Mapping) and hasattr(value, "__dataclass_fields__"):
                value = {key: item for key, item in vars(value).items() if item is not None}
            if not isinstance(value, Mapping) or set(value) != set(self.keys):
                raise InputError(f"{name} must be a dict with the keys {list(self.keys)}")
            value = [value[key] for key in self.keys]
        elif not isinstance(value, list | tuple) or len(value) != len(self.children):
            raise InputError(f"{name} must be a sequence of {len(self.children)} items")
        pairs = zip(self.children, value, self.keys or range(len(value)), strict=True)
        return [
            leaf for tree, item, key in pairs for leaf in tree.flatten(item, f"{name}[{key!r}]")
        ]


LEAF = Tree(None)
_DEEPEST = 100


def parse_tree(spec: str, what: str) -> Tree:
    try:
        if spec.startswith("["):
            return _from_json(json.loads(spec)[1], _DEEPEST)
        tokens = re.findall(r"'[^']*':|(?<!\d)\d+:|[TLDN]\d+(?:#\d+)*|\$", spec)
        return _from_tokens(iter(tokens), _DEEPEST)
    except ValueError, LookupError, TypeError, StopIteration, RuntimeError:
        raise FormatError(f"the structure of {what} is damaged") from None


def result_tree(signature: Signature, method: str) -> tuple[Tree, int]:
    """The structure of the module's results, and how many mutated inputs come before them."""
    count = len(signature.outputs)
    if not signature.output_tree:
        return (LEAF if count == 1 else Tree(list, (LEAF,) * count)), 0
    tree = parse_tree(signature.output_tree, f"the results of {method!r}")
    if tree.leaves > count:
        raise FormatError(f"the structure of the results of {method!r} is damaged")
    return tree, min(len(signature.mutations), count - tree.leaves)


def _deeper(levels_left: int) -> int:
    if not levels_left:
        raise ValueError("too deep")
    return levels_left - 1


def _from_json(node: dict[str, Any], levels_left: int) -> Tree:
    if node["type"] is None:
        return LEAF
    children = tuple(_from_json(child, _deeper(levels_left)) for child in node["children_spec"])
    context = node["context"]
    if isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    if isinstance(context, dict):
        context = context.get("dict_context")
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]  # a dataclass lists its fields, then those that are None
    if isinstance(context, list) and len(set(context)) == len(context) == len(children):
        return Tree(dict, children, tuple(context))
    if len(node.get("fields", ())) == len(children) > 0:
        return Tree(_named_tuple(*node["fields"]), children)
    return Tree(list if node["type"] == "builtins.list" else tuple, children)


def _from_tokens(tokens: Iterator[str], levels_left: int) -> Tree:
    """The notation of ExecuTorch's C++ builds, such as `T2#1#0(T1#1($),D0())`."""
    token = next(tokens)
    if token == "$":
        return LEAF
    kind = {"T": tuple, "N": tuple, "L": list, "D": dict}[token[0]]
    keys, children = list[Any](), []
    for _ in range(int(token[1:].partition("#")[0])):
        if kind is dict:
            key = next(tokens)[:-1]
            keys.append(key[1:-1] if key.startswith("'") else int(key))
        children.append(_from_tokens(tokens, _deeper(levels_left)))
    return Tree(kind, tuple(children), tuple(keys))
