"""The bytes that all of a program's methods share: constants, state and delegates' payloads."""

import functools
import warnings
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from rushlight.errors import ExportError
from rushlight.exir import graphs
from rushlight.exir.borrowing import Loans, bytes_of, is_dense, require_same_weights
from rushlight.exir.state import is_blank
from rushlight.formats.container import round_up
from rushlight.formats.named_data import BufferPool
from rushlight.formats.scalar_types import ScalarType, dtype_named, scalar_type


@functools.cache
def scalar_type_of(dtype: torch.dtype) -> ScalarType:
    return scalar_type(dtype_named(str(dtype)))


@dataclass(eq=False)
class Stored:
    """A parameter, buffer or constant, however many methods use it."""

    name: str | None
    tensor: torch.Tensor
    mutable: bool = False
    trainable: bool = False
    index: int | None = None
    offset: int = 0


class Storage:
    def __init__(
        self, methods: dict[str, ExportedProgram], alignment: int, share_by_name: bool
    ) -> None:
        self.constants = BufferPool()
        self.initial_states = BufferPool()
        self.payloads = BufferPool()
        self.stored: dict[Node, Stored] = {}
        self.loans = Loans()
        require_same_weights(methods.values())
        self._identify(methods, share_by_name)

        # ExecuTorch lets methods overlay their first arenas, so their state needs one of its own.
        self.state_arena = 2 if len(methods) > 1 else 1
        self.state_size = 0
        for item in dict.fromkeys(self.stored.values()):
            if item.mutable:
                item.offset = self.state_size
                self.state_size += round_up(item.tensor.nbytes, alignment)

    def data_index(self, item: Stored) -> int:
        """The item's index among the constants or initial states, where it goes on first use."""
        if item.mutable and is_blank(item.tensor):
            return 0
        if item.index is None:
            data = bytes_of(item.tensor)
            # State is copied now, since running the user's module would change it.
            index = (
                self.initial_states.add(bytes(data)) if item.mutable else self.constants.add(data)
            )
            item.index = index + 1  # Entry 0 of both tables is a dummy.
            if not item.mutable:
                self.loans.add(item.name or "A constant", data, item.tensor)
        return item.index

    def _identify(self, methods: dict[str, ExportedProgram], share_by_name: bool) -> None:
        by_memory: dict[Hashable, Stored] = {}
        by_name: dict[str, Stored] = {}
        changing = {
            name
            for program in methods.values()
            for name in (*graphs.mutated_names(program), *trained_names(program))
        }
        kept_apart: dict[str, None] = {}
        for method, program in methods.items():
            mutated, trained = graphs.mutated_names(program), trained_names(program)
            tensors = graphs.stored_tensors(program)
            # Of a tied weight's names, the one that the graph uses comes first and is kept.
            for node in sorted(tensors, key=lambda node: not node.users):
                name, tensor = tensors[node]
                _require_data(name, tensor)
                item = by_memory.get(memory := graphs.memory_of(tensor))
                if (
                    item is None
                    and name in by_name
                    and graphs.are_equal(by_name[name].tensor, tensor)
                ):
                    if share_by_name or name not in changing:
                        item = by_name[name]
                    else:
                        kept_apart[name] = None
                if item is None:
                    unique = f"{method}.{name}" if name in by_name else name
                    item = by_name[unique] = Stored(_public(unique), tensor)
                item.trainable |= name in trained
                item.mutable |= item.trainable or name in mutated
                self.stored[node] = by_memory[memory] = item
        if kept_apart:
            warnings.warn(
                f"Methods hold different buffers named {list(kept_apart)}, so each has its own "
                "state, as in PyTorch. To share it, export them from one module, or use "
                "MemoryPlanningPass(share_mutable_buffers=True).",
                stacklevel=2,
            )


def trained_names(program: ExportedProgram) -> list[str]:
    specs = program.graph_signature.output_specs
    return [str(spec.target) for spec in specs if spec.kind == OutputKind.GRADIENT_TO_PARAMETER]


def _public(name: str) -> str | None:
    """Literals that tracing lifted are part of the code: they have no name and never move out."""
    return None if "lifted_tensor" in name else name


def _require_data(name: str, tensor: torch.Tensor) -> None:
    if not is_dense(tensor):
        raise ExportError(
            f"{name} is meta, sparse or quantized. Only dense tensors with data can be saved."
        )
