"""The structure of a method's arguments and results, as PyTorch's JSON tree specs."""

import dataclasses
import json
from collections import namedtuple
from typing import Any

from torch.utils import _pytree as pytree


def dump_tree(tree: pytree.TreeSpec) -> str:
    protocol, root = json.loads(pytree.treespec_dumps(_serialisable(tree)))
    _add_fields(root, tree)
    return json.dumps([protocol, root])


def _add_fields(node: dict[str, Any], tree: pytree.TreeSpec) -> None:
    """A named tuple's fields go under a key of our own, which PyTorch's reader ignores."""
    kind = tree.context if tree.type is namedtuple else tree.type
    if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "__match_args__"):
        node["fields"] = kind.__match_args__
    for child, subtree in zip(node["children_spec"], tree.children(), strict=True):
        _add_fields(child, subtree)


def _serialisable(tree: pytree.TreeSpec) -> pytree.TreeSpec:
    """Replace containers that have no registered name with dicts or tuples."""
    if tree.is_leaf():
        return tree
    children = [_serialisable(child) for child in tree.children()]
    candidate = pytree.TreeSpec(tree.type, tree.context, children)
    try:
        pytree.treespec_dumps(candidate)
    except NotImplementedError, TypeError, RuntimeError:
        if dataclasses.is_dataclass(tree.type) and isinstance(tree.context[0], list):
            return pytree.TreeSpec(dict, tree.context[0], children)
        return pytree.TreeSpec(tuple, None, children)
    return candidate
