"""Calls the module that is being exported, and leaves it as it was."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from rushlight.exir import patches
from rushlight.exir.examples import Example
from rushlight.exir.modules.snapshot import Snapshot, left_as_it_was
from rushlight.exir.unchecked_kernels import CheckingBounds

type Run = Callable[[Example], list[Any]]


class EagerModule:
    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.written: list[torch.Tensor] = []
        """The stored tensors that a trace changes in place. No other weight needs a copy."""

    def restored(self) -> AbstractContextManager[Snapshot]:
        """Every call belongs inside this."""
        return left_as_it_was(self.module, self.written)

    @contextmanager
    def running(self) -> Iterator[Run]:
        with self.restored():
            yield self.call

    def call(self, example: Example) -> list[Any]:
        """The results, flat, and then the inputs as the call leaves them."""
        inputs = example.copies()
        results = pytree.tree_leaves(self.call_with(*example.tree.unflatten(inputs)))
        # A later call may change a result that is also state.
        return [*pytree.tree_map_only(torch.Tensor, torch.clone, results), *inputs]

    def call_with(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(action="ignore"),
            patches.applied("fused_attention"),
            CheckingBounds(),
        ):
            return self.module(*args, **kwargs)
