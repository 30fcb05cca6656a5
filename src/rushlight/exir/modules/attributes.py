"""Plain attributes as state. PyTorch traces only buffers as that, and forgets the rest."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from rushlight.exir.modules.snapshot import Attribute, attributes_of


def _by_path(module: torch.nn.Module) -> dict[str, Attribute]:
    return {attribute.path: attribute for attribute in attributes_of(module)}


class StateAttributes:
    """Each of an attribute's tensors gets a buffer, which it is read from and written back to."""

    def __init__(self) -> None:
        self._buffers: dict[str, dict[int, tuple[str, torch.Tensor]]] = {}

    def __contains__(self, path: str) -> bool:
        return path in self._buffers

    def add(self, path: str, leaves: list[Any]) -> None:
        stem = re.sub(r"\W+", "_", path.removeprefix("self.")).strip("_")
        self._buffers[path] = {
            position: (f"{stem}_state{position or ''}", leaf.detach().clone())
            for position, leaf in enumerate(leaves)
            if torch.is_tensor(leaf)
        }

    @contextmanager
    def traced(self, module: torch.nn.Module, refuse: Callable[[str], Exception]) -> Iterator[None]:
        """The buffers stay on the module, so use this where the module is restored afterwards."""
        for buffers in self._buffers.values():
            for name, tensor in buffers.values():
                module.register_buffer(name, tensor)

        def read(*_: Any) -> None:
            attributes = _by_path(module)
            for path, buffers in self._buffers.items():
                attribute = attributes[path]
                leaves, tree = attribute.flat()
                for position, (name, _tensor) in buffers.items():
                    leaves[position] = getattr(module, name)
                attribute.holder[attribute.key] = tree.unflatten(leaves)

        def write(_: torch.nn.Module, inputs: Any, results: Any) -> Any:
            # A result, or another new value, may be the very buffer that is to be overwritten.
            results = pytree.tree_map_only(torch.Tensor, torch.clone, results)
            attributes, changes = _by_path(module), []
            for path, buffers in self._buffers.items():
                leaves = attributes[path].flat()[0]
                for position, (name, _tensor) in buffers.items():
                    buffer, new = getattr(module, name), leaves[position : position + 1]
                    if not new or not is_like(new[0], buffer):
                        raise refuse(path)
                    if new[0] is not buffer:
                        changes.append((buffer, new[0].detach().clone()))
            for buffer, new in changes:
                buffer.copy_(new)
            return results

        if not self._buffers:
            yield
            return
        with (
            module.register_forward_pre_hook(read, prepend=True),
            module.register_forward_hook(write),
        ):
            yield


def is_like(new: Any, old: Any) -> bool:
    are_tensors = torch.is_tensor(new) and torch.is_tensor(old)
    return are_tensors and new.dtype == old.dtype and new.shape == old.shape


@contextmanager
def unknown_numbers(module: torch.nn.Module, paths: list[str]) -> Iterator[None]:
    """Trace with the attributes' numbers as symbols, so that whatever depends on them shows."""

    def unknown(leaf: Any) -> Any:
        dtype = {int: torch.int64, float: torch.float64}.get(type(leaf))
        return leaf if dtype is None else torch.empty((), dtype=dtype).item()

    def replace(*_: Any) -> None:
        for attribute in map(_by_path(module).__getitem__, paths):
            value = attribute.holder[attribute.key]
            attribute.holder[attribute.key] = pytree.tree_map(unknown, value)

    with module.register_forward_pre_hook(replace, prepend=True):
        yield
