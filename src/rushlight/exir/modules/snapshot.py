"""Everything that a module holds, so that a call's changes can be seen and undone."""

import random
from collections import deque
from collections.abc import Collection, Iterator, Set
from contextlib import contextmanager
from logging import Logger
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_DEPTH = 2
"""How many plain objects deep, below a module, its attributes are followed."""


class Attribute(NamedTuple):
    """A module's, or that of an object that a module holds. A buffer is one too."""

    path: str
    holder: dict[str, Any]
    key: str
    is_buffer: bool

    def flat(self) -> tuple[list[Any], pytree.TreeSpec]:
        return pytree.tree_flatten(self.holder.get(self.key))


class Snapshot:
    """`copied` says whether tensors' elements are kept too, and of which parameters."""

    def __init__(self, module: torch.nn.Module, copied: Collection[torch.Tensor] | None = None):
        self._module = module
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._elements: dict[int, tuple[Any, Any, Any]] = {}
        self._copied = None if copied is None else {id(each) for each in copied}
        self.values = {each.path: each.flat() for each in attributes_of(module)}
        for _, holder in _holders(module):
            self._keep(vars(holder))

    def _keep(self, value: Any) -> None:
        if id(value) in self._containers or id(value) in self._elements:
            return
        if isinstance(value, dict | list | set | deque | tuple):
            items = list(dict.items(value) if isinstance(value, dict) else value)
            self._containers[id(value)] = value, items
            for item in dict.values(value) if isinstance(value, dict) else value:
                self._keep(item)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._elements[id(value)] = value, value, value.copy()
        elif isinstance(value, torch.Tensor) and self._copied is not None and _has_data(value):
            is_copied = not isinstance(value, torch.nn.Parameter) or id(value) in self._copied
            copy = value.detach().clone() if is_copied else None
            self._elements[id(value)] = value, value.data, copy

    def changed(self) -> list[Attribute]:
        """The attributes that now hold something else."""
        absent = pytree.tree_flatten(None)

        def differs(attribute: Attribute) -> bool:
            (old, old_tree), (new, tree) = self.values.get(attribute.path, absent), attribute.flat()
            return tree != old_tree or not all(map(self._is_same, old, new, strict=True))

        return list(filter(differs, attributes_of(self._module)))

    def _is_same(self, old: Any, new: Any) -> bool:
        if old is not new:
            return type(old) is type(new) and isinstance(old, int | float | str) and old == new
        if id(old) in self._containers:  # a set
            return self._containers[id(old)][1] == list(old)
        return id(old) not in self._elements or _is_intact(*self._elements[id(old)])

    def forget(self, attribute: Attribute) -> None:
        """Undo the changes to one attribute."""
        if attribute.path not in self.values:
            del attribute.holder[attribute.key]
            return
        leaves, tree = self.values[attribute.path]
        attribute.holder[attribute.key] = tree.unflatten(leaves)
        self._restore({id(leaf) for leaf in leaves})

    def restore(self) -> None:
        self._restore(self._containers.keys() | self._elements.keys())

    def _restore(self, chosen: Set[int]) -> None:
        for container, items in (self._containers[n] for n in chosen & self._containers.keys()):
            if not _has_items(container, items):
                _refill(container, items)
        for value, memory, copy in (self._elements[n] for n in chosen & self._elements.keys()):
            if _is_intact(value, memory, copy):
                continue
            if isinstance(value, np.ndarray):
                value[...] = copy
                continue
            value.data = memory
            if copy is not None:
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(copy)


def _has_data(tensor: torch.Tensor) -> bool:
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    return not is_lazy and tensor.layout == torch.strided and not tensor.is_meta


def _is_intact(value: Any, memory: Any, copy: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.tobytes() == copy.tobytes()
    if (value.data_ptr(), value.shape) != (memory.data_ptr(), memory.shape):
        return False
    return copy is None or bool(((memory == copy) | ((memory != memory) & (copy != copy))).all())


def _has_items(container: Any, items: list[Any]) -> bool:
    if isinstance(container, dict):
        now = [each for item in dict.items(container) for each in item]
        items = [each for item in items for each in item]
    else:
        now = list(container)
    return len(now) == len(items) and all(a is b for a, b in zip(now, items, strict=True))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _holders(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Modules, and the plain objects that they hold, each with its path."""
    pending = deque((f"self.{name}".rstrip("."), each, 0) for name, each in module.named_modules())
    seen = {id(holder) for _, holder, _ in pending}
    while pending:
        path, holder, depth = pending.popleft()
        yield path, holder
        for key in vars(holder).keys() - _BOOKKEEPING if depth < _DEPTH else ():
            for inner, value in pytree.tree_leaves_with_path(vars(holder)[key]):
                if id(value) not in seen and _is_plain_object(value):
                    seen.add(id(value))
                    pending.append((f"{path}.{key}{pytree.keystr(inner)}", value, depth + 1))


def _is_plain_object(value: Any) -> bool:
    if isinstance(value, torch.Tensor | type | ModuleType | Logger | torch.fx.Graph):
        return False
    is_function = hasattr(value, "__code__") or hasattr(value, "__func__")
    return isinstance(getattr(value, "__dict__", None), dict) and not is_function


def attributes_of(module: torch.nn.Module) -> Iterator[Attribute]:
    for path, holder in _holders(module):
        own = vars(holder)
        for key in [key for key in own if key not in _BOOKKEEPING]:
            yield Attribute(f"{path}.{key}", own, key, is_buffer=False)
        if isinstance(holder, torch.nn.Module):
            for key in holder._buffers:
                yield Attribute(f"{path}.{key}", holder._buffers, key, is_buffer=True)


@contextmanager
def left_as_it_was(
    module: torch.nn.Module, copied: Collection[torch.Tensor] | None = None
) -> Iterator[Snapshot]:
    """Undo what happens inside, to the module and to the generators of random numbers."""
    snapshot, python, numpy = Snapshot(module, copied), random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield snapshot
    finally:
        snapshot.restore()
        random.setstate(python)
        np.random.set_state(numpy)
