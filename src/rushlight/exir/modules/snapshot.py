"""Everything that a module holds, so that a call's changes can be seen and undone."""

import inspect
import itertools
import numbers
import operator
from collections import deque
from collections.abc import Collection, Iterator, MutableMapping, Set
from contextlib import contextmanager
from logging import Logger
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from rushlight.exir import graphs, patches

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_LONGEST = 1000
_DEPTH = 2
"""How many plain objects deep, below a module, its attributes are followed."""


class Attribute(NamedTuple):
    """A module's, or that of an object that a module holds."""

    path: str
    holder: MutableMapping[str, Any]
    key: str
    kind: Literal["plain", "buffer", "parameter"]

    @property
    def value(self) -> Any:
        return self.holder.get(self.key)

    def flat(self) -> tuple[list[Any], pytree.TreeSpec]:
        return _flat(self.value)


def _flat(value: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """A container stays whole if it is very long, as a vocabulary is, or comes round again."""
    seen = set()

    def is_leaf(part: Any) -> bool:
        if not isinstance(part, dict | list):
            return False
        is_known = id(part) in seen
        seen.add(id(part))
        return is_known or len(part) > _LONGEST

    return pytree.tree_flatten(value, is_leaf)


class _Slots(MutableMapping[str, Any]):
    """What `vars` would give, for an object that has `__slots__` instead."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder

    def __getitem__(self, key: str) -> Any:
        if not hasattr(self._holder, key):
            raise KeyError(key)
        return getattr(self._holder, key)

    def __setitem__(self, key: str, value: Any) -> None:
        object.__setattr__(self._holder, key, value)

    def __delitem__(self, key: str) -> None:
        object.__delattr__(self._holder, key)

    def __iter__(self) -> Iterator[str]:
        names = (
            name
            for name, member in inspect.getmembers_static(type(self._holder))
            if type(member) is MemberDescriptorType
        )
        return iter([name for name in names if hasattr(self._holder, name)])

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Snapshot:
    """`copied` says whether tensors' elements are kept too, and of which parameters."""

    def __init__(self, module: torch.nn.Module, copied: Collection[torch.Tensor] | None = None):
        self._module = module
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._elements: dict[int, tuple[Any, Any, Any]] = {}
        self._copied = None if copied is None else {id(each) for each in copied}
        self.values = {each.path: each.flat() for each in attributes_of(module)}
        for _, holder in _holders(module):
            self._keep(holder)

    def _keep(self, value: Any) -> None:
        if id(value) in self._containers or id(value) in self._elements:
            return
        if isinstance(value, dict | _Slots | list | set | deque | tuple):
            self._containers[id(value)] = value, _items(value)
            for item in _items(value):
                if not isinstance(item, str | int | float):
                    self._keep(item)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._elements[id(value)] = value, value, value.copy()
        elif self._copied is not None and has_data(value):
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
            return type(old) is type(new) and isinstance(old, numbers.Number | str) and old == new
        if id(old) in self._containers:
            return _has_items(*self._containers[id(old)])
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


def has_data(value: Any) -> bool:
    """Whether it is a tensor whose elements lie in memory."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not value.is_nested and not value.is_meta


def _is_intact(value: Any, memory: Any, copy: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.tobytes() == copy.tobytes()
    if (value.data_ptr(), value.shape) != (memory.data_ptr(), memory.shape):
        return False
    return copy is None or bool(((memory == copy) | ((memory != memory) & (copy != copy))).all())


def _items(container: Any) -> list[Any]:
    """For a mapping, its keys and values in turn."""
    if isinstance(container, dict | _Slots):
        pairs = dict.items(container) if isinstance(container, dict) else container.items()
        return [each for pair in pairs for each in pair]
    return list(container)


def _has_items(container: Any, items: list[Any]) -> bool:
    now = _items(container)
    return len(now) == len(items) and all(map(operator.is_, now, items, strict=True))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict | _Slots):
        for key, value in itertools.batched(items, 2, strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _holders(module: torch.nn.Module) -> Iterator[tuple[str, MutableMapping[str, Any]]]:
    """The attributes of each module, and of the plain objects that it holds, with their path."""
    pending = deque((f"self.{name}".rstrip("."), each, 0) for name, each in module.named_modules())
    seen = {id(owner) for _, owner, _ in pending}
    while pending:
        path, owner, depth = pending.popleft()
        holder = vars(owner) if type(owner).__dictoffset__ else _Slots(owner)
        yield path, holder
        for key in [key for key in holder if key not in _BOOKKEEPING and depth < _DEPTH]:
            leaves, tree = _flat(holder[key])
            for position, value in enumerate(leaves):
                if id(value) not in seen and _is_plain_object(value):
                    seen.add(id(value))
                    inner = graphs.leaf_paths(tree)[position]
                    pending.append((f"{path}.{key}{inner}", value, depth + 1))


def _is_plain_object(value: Any) -> bool:
    others = torch.Tensor | type | ModuleType | FunctionType | MethodType | Logger | torch.fx.Graph
    has_attributes = type(value).__dictoffset__ or getattr(type(value), "__slots__", None)
    return bool(has_attributes) and not issubclass(type(value), others)


def attributes_of(module: torch.nn.Module) -> Iterator[Attribute]:
    for path, holder in _holders(module):
        for key in [key for key in holder if key not in _BOOKKEEPING]:
            yield Attribute(f"{path}.{key}", holder, key, "plain")
        if holder.keys() >= _BOOKKEEPING:
            for key in holder["_buffers"]:
                yield Attribute(f"{path}.{key}", holder["_buffers"], key, "buffer")
            for key in holder["_parameters"]:
                yield Attribute(f"{path}.{key}", holder["_parameters"], key, "parameter")


@contextmanager
def left_as_it_was(
    module: torch.nn.Module, copied: Collection[torch.Tensor] | None = None
) -> Iterator[Snapshot]:
    """Undo what happens inside, to the module and to the generators of random numbers."""
    snapshot = Snapshot(module, copied)
    try:
        with torch.random.fork_rng(devices=[]), patches.applied(generators=module):
            yield snapshot
    finally:
        snapshot.restore()
