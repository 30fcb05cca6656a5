"""`Runtime`, where ExecuTorch's staged interface to running starts."""

from enum import Enum
from functools import cache
from typing import Any

from rushlight.errors import UnsupportedError
from rushlight.limits import Limits
from rushlight.runtime.callbacks import backend_names, operator_names
from rushlight.runtime.external import DataSources, FileSource
from rushlight.runtime.program import Program


class Verification(Enum):
    Minimal = 0
    """Headers and sizes now, and the rest when a method is loaded."""
    InternalConsistency = 1


class BackendRegistry:
    @property
    def registered_backend_names(self) -> list[str]:
        return backend_names()

    def is_available(self, backend_name: str) -> bool:
        return backend_name in backend_names()


class OperatorRegistry:
    @property
    def operator_names(self) -> set[str]:
        return operator_names()


class Runtime:
    backend_registry, operator_registry = BackendRegistry(), OperatorRegistry()

    @staticmethod
    @cache
    def get() -> Runtime:
        return Runtime()

    def load_program(
        self,
        source: FileSource | Any,
        *,
        verification: Verification = Verification.InternalConsistency,
        data_path: DataSources = None,
        threads: int | None = None,
        enable_etdump: bool = False,
        debug_buffer_size: int = 0,
        limits: Limits | None = None,
    ) -> Program:
        """`source` is a path, bytes, or an open binary file."""
        if enable_etdump or debug_buffer_size:
            raise UnsupportedError("Rushlight writes no ETDump; `rushlight compare` shows layers")
        source = source.read() if hasattr(source, "read") else source
        program = Program(source, data_path, threads, limits=limits)
        file = program.file
        if verification not in (Verification.Minimal, Verification.Minimal.value):
            with program.unchanged():
                file.verify()
        return program
