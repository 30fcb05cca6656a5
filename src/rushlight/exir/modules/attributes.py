"""Plain attributes as state. PyTorch traces only buffers as that, and forgets the rest."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from rushlight.errors import ExportError
from rushlight.exir.agreement import is_like
from rushlight.exir.modules.snapshot import Attribute, attributes_of


def _by_path(module: torch.nn.Module) -> dict[str, Attribute]:
    return {attribute.path: attribute for attribute in attributes_of(module)}


class StateAttributes:
    """Each of an attribute's tensors gets a buffer, which it is read from and written back to."""

    def __init__(self) -> None:
        self._buffers: dict[str, dict[int, tuple[str, torch.Tensor]]] = {}

    def __contains__(self, path: str) -> bool:
        return path in self._buffers

    def add(self, path: str, leaves: list[Any], module: torch.nn.Module) -> None:
        stem = re.sub(r"\W+", "_", path.removeprefix("self.")).strip("_")
        taken = {name for buffers in self._buffers.values() for name, _ in buffers.values()}
        numbered = (f"{stem}_state{number or ''}" for number in itertools.count())
        names = (name for name in numbered if name not in taken and not hasattr(module, name))
        self._buffers[path] = {
            position: (next(names), leaf.detach().clone())
            for position, leaf in enumerate(leaves)
            if torch.is_tensor(leaf)
        }

    @contextmanager
    def traced(self, module: torch.nn.Module) -> Iterator[None]:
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
                        raise ExportError(
                            f"The model changes the shape or type of {path}, which is state."
                        )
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
