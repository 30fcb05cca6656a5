"""The staged interface to running: `Runtime`, `Program` and what they say about a method."""

import os
import sys
from enum import Enum
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from rushlight.compiler.artifact import Artifact, Source
from rushlight.compiler.target import host_target
from rushlight.errors import InputError
from rushlight.formats.layout import TensorLayout
from rushlight.formats.scalar_types import ScalarType
from rushlight.runtime.cache import cached
from rushlight.runtime.executable import Executable
from rushlight.runtime.external import DataSources, ExternalData, FileSource, open_source
from rushlight.runtime.memory import MemoryManager
from rushlight.runtime.method import Method
from rushlight.runtime.state import StateStore
from rushlight.runtime.threads import thread_count

if TYPE_CHECKING:
    from rushlight.formats import schema
    from rushlight.formats.pte import ProgramFile
    from rushlight.formats.schema import Tensor as DeclaredTensor


class Verification(Enum):
    Minimal = 0
    """Headers and sizes now, and the rest when a method is loaded."""
    InternalConsistency = 1


class TensorInfo(NamedTuple):
    layout: TensorLayout
    planned: bool

    def sizes(self) -> tuple[int, ...]:
        return tuple(self.layout.sizes)

    def dtype(self) -> ScalarType:
        return self.layout.scalar_type

    def nbytes(self) -> int:
        return self.layout.nbytes

    def is_memory_planned(self) -> bool:
        return self.planned


class MethodMeta:
    """What the file declares about a method. Sizes are upper bounds."""

    def __init__(self, plan: "schema.ExecutionPlan") -> None:
        self._plan = plan

    def name(self) -> str:
        return self._plan.name

    def num_inputs(self) -> int:
        return len(self._plan.inputs)

    def num_outputs(self) -> int:
        return len(self._plan.outputs)

    def input_tensor_meta(self, index: int) -> TensorInfo:
        return self._tensor(self._plan.inputs, index, "input")

    def output_tensor_meta(self, index: int) -> TensorInfo:
        return self._tensor(self._plan.outputs, index, "output")

    def num_memory_planned_buffers(self) -> int:
        return len(self.memory_planned_buffer_sizes())

    def memory_planned_buffer_size(self, index: int) -> int:
        return self._item(self.memory_planned_buffer_sizes(), index, "arena")

    def memory_planned_buffer_sizes(self) -> list[int]:
        """As `MemoryManager` takes them."""
        return self._plan.non_const_buffer_sizes[1:]

    def _item(self, items: list[int], index: int, what: str) -> int:
        if not 0 <= index < len(items):
            raise InputError(f"{self.name()} has no {what} {index}; it has {len(items)}")
        return items[index]

    def _tensor(self, numbers: list[int], index: int, what: str) -> TensorInfo:
        from rushlight.formats import schema

        value = self._plan.values[self._item(numbers, index, what)].val
        if not isinstance(value, schema.Tensor):
            raise InputError(f"{what} {index} of {self.name()} is not a tensor")
        return TensorInfo(value.tensor_layout, value.allocation_info is not None)


class Program:
    """A `.pte` and its `.ptd` files. It is compiled, whole, when its first method is loaded."""

    def __init__(
        self,
        source: FileSource,
        data: DataSources = None,
        threads: int | None = None,
        target: str | None = None,
    ) -> None:
        self.threads, self.target = thread_count(threads), host_target(target)
        self._bytes, self.name = open_source(source, "the program")
        self._external = ExternalData(source, self.name, data)
        self._methods: dict[str, Method] = {}

    @cached_property
    def file(self) -> "ProgramFile":
        from rushlight.formats.pte import ProgramFile  # a load from the cache never parses it

        return ProgramFile(self._bytes, self.name)

    @property
    def schema(self) -> "schema.Program":
        return self.file.program

    @property
    def method_names(self) -> set[str]:
        return {plan.name for plan in self.schema.execution_plan}

    def metadata(self, name: str) -> MethodMeta:
        self.file.verify(name)
        return next(MethodMeta(plan) for plan in self.schema.execution_plan if plan.name == name)

    def tensor_bytes(self, tensor: "DeclaredTensor") -> memoryview | None:
        """The stored bytes of a constant or of an initial state, if there are any."""
        if tensor.external_key is not None:
            return self._external.tensor_bytes(tensor.external_key, tensor.tensor_layout)
        span = self.file.tensor_span(tensor)
        return None if span is None else span.of(self._bytes)

    def load_method(self, name: str, memory: MemoryManager | None = None) -> Method:
        """With `memory`, the method's state lies there, and starts afresh."""
        if name not in self.executable.artifact.methods:
            names = list(self.executable.artifact.methods)
            raise InputError(f"{self.name} has no method {name!r}; it has {names}")
        if memory is not None:
            return Method(self.executable, name, StateStore(self.executable, memory))
        if name not in self._methods:
            self._methods[name] = Method(self.executable, name, self.state)
        return self._methods[name]

    @cached_property
    def state(self) -> StateStore:
        return StateStore(self.executable)

    @cached_property
    def executable(self) -> Executable:
        skip, shown = (os.environ.get(f"RUSHLIGHT_{name}", "") for name in ("SKIP", "SHOW"))
        if skip or shown:
            artifact = self._compile(skip.replace(",", " ").split(), shown.split(","))
        else:
            artifact = cached(self._bytes, self.target, lambda: self._compile([], []))
        return Executable(artifact, self._read, self.threads)

    def _compile(self, skip: list[str], shown: list[str]) -> Artifact:
        file = self.file  # a bad file is refused before the compiler is imported

        from rushlight.compiler.pipeline import compile_program

        def show(stage: str, text: str) -> None:
            if stage in shown or "all" in shown:
                print(f"--- after {stage}\n{text}", file=sys.stderr)

        return compile_program(file, self.target, skip, show if any(shown) else None)

    def _read(self, source: Source) -> memoryview:
        if source.key is None:
            return self._bytes[source.offset : source.offset + source.size]
        layout = TensorLayout(ScalarType(source.scalar_type), [*source.sizes], [*source.dim_order])
        return self._external.tensor_bytes(source.key, layout)


class Runtime:
    @staticmethod
    @cache
    def get() -> "Runtime":
        return Runtime()

    def load_program(
        self,
        source: FileSource | Any,
        *,
        verification: Verification = Verification.InternalConsistency,
        data_path: DataSources = None,
        threads: int | None = None,
    ) -> Program:
        """`source` is a path, bytes, or an open binary file."""
        program = Program(source.read() if hasattr(source, "read") else source, data_path, threads)
        file = program.file
        if verification is Verification.InternalConsistency:
            file.verify()
        return program
