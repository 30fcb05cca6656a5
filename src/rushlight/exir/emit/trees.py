"""The structure of a method's arguments and results, as PyTorch's JSON tree specs."""

import dataclasses

from torch.utils import _pytree as pytree


def dump_tree(tree: pytree.TreeSpec) -> str:
    return pytree.treespec_dumps(_serialisable(tree))


def _serialisable(tree: pytree.TreeSpec) -> pytree.TreeSpec:
    """Replace containers that have no registered name with dicts or tuples."""
    if tree.is_leaf():
        return tree
    children = [_serialisable(child) for child in tree.children()]
    candidate = pytree.TreeSpec(tree.type, tree.context, children)
    try:
        pytree.treespec_dumps(candidate)
    except (NotImplementedError, TypeError, RuntimeError):
        if dataclasses.is_dataclass(tree.type) and isinstance(tree.context[0], list):
            return pytree.TreeSpec(dict, tree.context[0], children)
        return pytree.TreeSpec(tuple, None, children)
    return candidate
