"""A program file, compiled or fetched from the cache, and its methods."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

from rushlight import system
from rushlight.compiler.artifact import Artifact, Source
from rushlight.compiler.processors import host_target, host_targets
from rushlight.errors import InputError
from rushlight.formats.files import unchanged
from rushlight.formats.scalar_types import ScalarType
from rushlight.limits import Limits, chosen_limits
from rushlight.runtime.cache import cached
from rushlight.runtime.executable import Executable
from rushlight.runtime.external import DataSources, ExternalData, FileSource, KeptFile, open_source
from rushlight.runtime.instance import Instance
from rushlight.runtime.method import Method
from rushlight.runtime.state import StateStore
from rushlight.runtime.threads import thread_count

if TYPE_CHECKING:
    from rushlight.formats import schema
    from rushlight.formats.pte import ProgramFile
    from rushlight.formats.schema import Tensor as DeclaredTensor
    from rushlight.runtime.memory import MemoryManager
    from rushlight.runtime.method_meta import MethodMeta

# Loads take turns, and a fork waits for one: a child would inherit its locks, held for ever.
_LOADING = threading.RLock()
system.on_fork(
    before=_LOADING.acquire, after_in_parent=_LOADING.release, after_in_child=_LOADING.release
)


class StagedMethod(Method):
    def __init__(
        self, name: str, state: StateStore, metadata: MethodMeta, is_copy: bool = False
    ) -> None:
        super().__init__(name, state, is_copy)
        self.metadata = metadata

    def __reduce__(self) -> tuple[Any, ...]:
        return StagedMethod, (self.name, self._store, self.metadata, True)


class Program:
    """A `.pte` and its `.ptd` files. It is compiled, whole, when its first method is loaded."""

    def __init__(
        self,
        source: FileSource,
        data: DataSources = None,
        threads: int | None = None,
        target: str | None = None,
        traced: bool = False,
        limits: Limits | None = None,
        use_cache: bool = True,
    ) -> None:
        self._traced, self.limits = traced, chosen_limits(limits)
        self._use_cache, self._asked_for = use_cache, (threads, target)
        self.threads, self.target = thread_count(threads), host_target(target)
        self._bytes, self.name = open_source(source, "the program")
        self.external = ExternalData(source, self._bytes, self.name, data)
        self._methods: dict[str, StagedMethod] = {}
        self._state: StateStore | None = None

    def unchanged(self) -> AbstractContextManager[None]:
        """Whatever reads the file, which may be mapped, does so under this."""
        return unchanged([self._bytes])

    @cached_property
    def file(self) -> ProgramFile:
        from rushlight.formats.pte import ProgramFile  # a load from the cache never parses it

        with self.unchanged():
            return ProgramFile(self._bytes, self.name)

    @property
    def schema(self) -> schema.Program:
        with self.unchanged():
            return self.file.program

    @property
    def method_names(self) -> set[str]:
        return {plan.name for plan in self.schema.execution_plan}

    def metadata(self, name: str) -> MethodMeta:
        from rushlight.runtime.method_meta import MethodMeta

        with self.unchanged():
            self.file.verify(name)
        return next(MethodMeta(plan) for plan in self.schema.execution_plan if plan.name == name)

    def tensor_bytes(self, tensor: DeclaredTensor) -> memoryview | None:
        """A copy of the stored bytes of a constant or of an initial state, if there are any."""
        with self.unchanged():
            if tensor.external_key is not None:
                stored = self.external.tensor_bytes(tensor.external_key, tensor.tensor_layout)
            elif (span := self.file.tensor_span(tensor)) is not None:
                stored = span.of(self._bytes)
            else:
                return None
            with unchanged([stored]):
                return memoryview(bytes(stored))

    def load_method(self, name: str, memory: MemoryManager | None = None) -> StagedMethod:
        """With `memory`, the method's state lies there, and starts afresh."""
        from rushlight.runtime.memory import MemoryManager

        if name not in self.executable.artifact.methods:
            names = list(self.executable.artifact.methods)
            raise InputError(f"{self.name} has no method {name!r}; it has {names}")
        if not isinstance(memory, MemoryManager | None):
            raise InputError(f"memory must be a MemoryManager, not {type(memory).__name__}")
        if memory is None and name in self._methods:
            return self._methods[name]
        state = self.state if memory is None else StateStore(self.state.instance, memory)
        method = StagedMethod(name, state, self.metadata(name))
        return self._methods.setdefault(name, method) if memory is None else method

    @property
    def state(self) -> StateStore:
        if self._state is None:
            with _LOADING:
                if self._state is None:
                    self._state = StateStore(Instance(self._link()))
        return self._state

    @property
    def executable(self) -> Executable:
        return self.state.instance.executable

    def _link(self) -> Executable:
        skip, shown = (os.environ.get(f"RUSHLIGHT_{name}", "") for name in ("SKIP", "SHOW"))
        with self.unchanged():
            if skip or shown or not self._use_cache:
                artifact = self._compile(
                    skip.replace(",", " ").split(), shown.replace(",", " ").split()
                )
            else:
                options = self.target, self._traced, self.limits
                artifact = cached(self._bytes, options, lambda: self._compile([], []))
            executable = Executable(artifact, self.read, self.threads)
            files = KeptFile(self._bytes), self.external.kept_files()
        executable.load_again = partial(_load_again, *files, *self._asked_for, self.limits)
        return executable

    def _compile(self, skip: list[str], shown: list[str]) -> Artifact:
        file = self.file  # a bad file is refused before the compiler is imported

        from rushlight.compiler.pipeline import compile_program
        from rushlight.runtime.compiling import compile_frugally

        def show(stage: str, text: str) -> None:
            print(f"--- after {stage}\n{text}", file=sys.stderr)

        options = {"skip": skip, "shown": shown, "show": show, "traced": self._traced}
        build = partial(compile_program, file, self.target, limits=self.limits, hosted=True)
        with self.unchanged():  # so that code for a mixture of two files never reaches the cache
            return compile_frugally(lambda: build(**options))

    def require_data_used(self) -> None:
        """To be called once the weights have been read."""
        if self.external.is_named() and not self.external.is_used:
            raise InputError(
                f"{self.name} holds its own weights, so `data` would be ignored; "
                "save it with external_weights=True"
            )

    def read(self, source: Source) -> memoryview:
        if source.key is None:
            return self._bytes[source.offset : source.offset + source.size]
        from rushlight.formats.layout import TensorLayout

        layout = TensorLayout(ScalarType(source.scalar_type), [*source.sizes], [*source.dim_order])
        return self.external.tensor_bytes(source.key, layout)


def _load_again(*recipe: Any) -> Executable:
    """Unpickle an executable. A worker keeps its last, since every task may bring the same one."""
    from multiprocessing import parent_process

    return (_load_and_keep if parent_process() else _load_here)(*recipe)


def _load_here(
    program: bytes, data: tuple[bytes, ...], threads: int | None, target: str | None, limits: Limits
) -> Executable:
    """This processor may lack the target that was asked for."""
    if all(each.name != target for each in host_targets()):
        target = None
    return Program(program, data, threads, target, limits=limits).executable


_load_and_keep = lru_cache(1)(_load_here)
