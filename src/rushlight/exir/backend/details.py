"""What a backend implements: a partitioner to choose nodes, and `preprocess` to compile them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.errors import ExportError
from rushlight.formats import Cord, NamedDataStoreOutput
from rushlight.formats.checks import list_of, require_type
from rushlight.formats.delegation import Partition
from rushlight.formats.schema import CompileSpec

_BYTES = bytes | bytearray | memoryview
_BACKENDS: dict[str, type[BackendDetails]] = {}


@runtime_checkable
class _Spec(Protocol):
    """Our `CompileSpec`, or ExecuTorch's."""

    key: str
    value: bytes


def checked_specs(compile_specs: Sequence[CompileSpec]) -> list[CompileSpec]:
    specs = list_of(compile_specs, _Spec, "compile_specs", "a CompileSpec")
    for spec in specs:
        require_type(spec.key, str, "a CompileSpec's key", "a str")
        require_type(spec.value, _BYTES, f"the value of the CompileSpec {spec.key!r}", "bytes")
    return specs


def check_compiled(data: bytes, specs: Sequence[CompileSpec], store: object) -> None:
    """Refuse what could not be written as a delegate."""
    require_type(data, _BYTES | Cord, "processed_bytes", "bytes")
    checked_specs(specs)
    require_type(store, NamedDataStoreOutput | None, "the named data", "a NamedDataStoreOutput")


@dataclass
class PreprocessResult:
    processed_bytes: bytes = b""
    debug_handle_map: dict[Any, tuple[int, ...]] | None = None
    # Data to store by key, in the `.pte` or in a `.ptd`.
    data_store_output: NamedDataStoreOutput | None = None
    # Stored after those that the partitioner gave.
    compile_specs: Sequence[CompileSpec] = ()
    # This delegate's part of an NPU's delegation report.
    partition: Partition | None = None

    def __post_init__(self) -> None:
        check_compiled(self.processed_bytes, self.compile_specs, self.data_store_output)


class BackendDetails(ABC):
    """Subclass this to define a backend. The subclass's name is the backend's id."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _BACKENDS[cls.__name__] = cls

    @staticmethod
    @abstractmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        """Compile a program. Its graph is a copy, but its tensors are the model's own."""

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        """Compile every partition of every method. Override this to share work between them."""
        return {
            method: list(map(cls.preprocess, programs, compile_specs[method], strict=True))
            for method, programs in edge_programs.items()
        }


def find_backend(backend_id: str) -> type[BackendDetails]:
    if backend_id not in _BACKENDS:
        raise ExportError(
            f"There is no backend {backend_id!r}. Import the module that defines that subclass of "
            f"BackendDetails. Known backends: {sorted(_BACKENDS)}."
        )
    return _BACKENDS[backend_id]


class DelegationSpec(NamedTuple):
    backend_id: str
    compile_specs: list[CompileSpec]


@dataclass
class PartitionResult:
    tagged_exported_program: ExportedProgram
    partition_tags: dict[str, DelegationSpec]


class Partitioner(ABC):
    def __init__(self, spec: Mapping[Any, object] = MappingProxyType({})) -> None:
        self._spec = spec

    def __call__(self, exported_program: ExportedProgram) -> PartitionResult:
        return self.partition(exported_program)

    @property
    def spec(self) -> Mapping[Any, object]:
        return self._spec

    @abstractmethod
    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        """Set `meta["delegation_tag"]` on nodes. Those with one tag become one delegate."""

    def check_model(self, program: ExportedProgram) -> None:
        """Refuse a model that this backend cannot take, before any time goes on quantizing it."""
        return None

    def quantizer(self) -> Any:
        """The PT2E quantizer that `quantize="int8"` means, if this backend needs its own."""
        return None

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[OpOverload], Callable[[Node], bool] | None]:
        """Operators to keep whole, and a test that each of their nodes must pass for that."""
        return [], None

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        return exported_program
