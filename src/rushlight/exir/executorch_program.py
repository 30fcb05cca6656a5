"""A finished program, and writing it to files."""

import copy
import functools
import os
import pprint
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from torch.export import ExportedProgram

from rushlight.errors import ExportError, FileError
from rushlight.exir.borrowing import remember_weights
from rushlight.exir.config import DEFAULT_EXTERNAL_TAG, ExecutorchBackendConfig, config_or_default
from rushlight.exir.delegates import delegation_of, lowered_modules_of
from rushlight.exir.emit.external import move_out
from rushlight.exir.emit.program import Emission
from rushlight.exir.external_tags import CONSTANT_TAG
from rushlight.exir.ranges.coverage import first_traces
from rushlight.exir.serialize import serialize_for_executorch
from rushlight.formats import Cord, DataEntry, FlatTensorSerializer, NamedDataStoreOutput, schema
from rushlight.formats.checks import require_type
from rushlight.formats.delegation import Delegation
from rushlight.formats.files import FilePath, require_path, write_together
from rushlight.formats.ptd import MARK_KEY, marked
from rushlight.formats.pte import ProgramFile


class Methods:
    """The programs of a manager, by method name."""

    def __init__(
        self, programs: dict[str, ExportedProgram], constant_methods: dict[str, Any] | None
    ) -> None:
        require_type(constant_methods, Mapping | None, "constant_methods", "a dict")
        self._programs = programs
        self._constant_methods = dict(constant_methods or {})
        remember_weights(programs.values())

    @property
    def methods(self) -> set[str]:
        return set(first_traces(self._programs))

    @property
    def config_methods(self) -> set[str]:
        return set(self._constant_methods)

    @property
    def delegation(self) -> dict[str, Delegation]:
        """The delegation report of each method that was lowered to an NPU."""
        reports = {name: delegation_of(program) for name, program in self._programs.items()}
        return {name: report for name, report in reports.items() if report}

    def exported_program(self, method_name: str = "forward") -> ExportedProgram:
        if method_name not in self._programs:
            raise ExportError(f"There is no method {method_name!r}, only {sorted(self._programs)}.")
        return self._programs[method_name]


class ExecutorchProgramManager(Methods):
    """Emitted methods. The weights are borrowed from the model until they are written."""

    quantization: Any = None
    """The `quantization.report.Report`, if `rushlight.export` quantized the model."""

    def __init__(
        self,
        execution_programs: dict[str, ExportedProgram],
        config_methods: dict[str, Any] | None = None,
        backend_config: ExecutorchBackendConfig | None = None,
        named_data: NamedDataStoreOutput | None = None,
        *,
        emission: Emission | None = None,
    ) -> None:
        super().__init__(execution_programs, config_methods)
        self._config = config_or_default(backend_config, ExecutorchBackendConfig, "backend_config")
        self._named_data = named_data or NamedDataStoreOutput([], {}, {})
        if emission is None:
            emission = Emission(execution_programs, self._constant_methods, self._config)
            emission.refuse_problems()
        self._emission = emission
        self._emitter_output = move_out(emission.output, self._configured_tags())
        delegates = lowered_modules_of(execution_programs.values())
        self._loans = [emission.storage.loans, *(each.loans for each in delegates)]

    def __deepcopy__(self, memo: dict[int, Any]) -> ExecutorchProgramManager:
        """The graphs are shared. A copy of their fake tensors would free memory twice."""
        for shared in (*self._programs.values(), *self._emission.storage.stored):
            memo[id(shared)] = shared
        duplicate = copy.copy(self)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    @property
    def executorch_program(self) -> schema.Program:
        return self._emitter_output.program

    @property
    def debug_handle_map(self) -> dict[str, dict[int, Any]]:
        return self._emitter_output.debug_handle_map

    @property
    def delegate_map(self) -> dict[str, dict[int, dict[str, Any]]]:
        return self._emitter_output.method_to_delegate_debug_id_map

    @property
    def instruction_id_to_num_outs_map(self) -> dict[str, dict[int, int]]:
        return self._emitter_output.instruction_id_to_num_outs_map

    def dump_executorch_program(self, verbose: bool = False, out: TextIO | None = None) -> None:
        plans = self.executorch_program.execution_plan
        pprint.pprint(plans if verbose else {plan.name: plan.operators for plan in plans}, out)

    @functools.cached_property
    def buffer(self) -> bytes:
        """The `.pte`, as one copy in memory. `save` and `write_to_file` make none."""
        return bytes(self._files()[0])

    @property
    def _tensor_data(self) -> dict[str, Cord]:
        """Each `.ptd`, by tag. ExecuTorch has no public name for this, so scripts use this one."""
        return self._files()[1]

    def write_to_file(self, open_file: BinaryIO) -> None:
        self._files()[0].write_to_file(open_file)

    def write_tensor_data_to_file(self, outdir: FilePath) -> None:
        """Write `TAG.ptd` in the folder for each external tag."""
        require_path(outdir, "outdir")
        files = {_file_name(tag): data for tag, data in self._tensor_data.items()}
        if len({name.casefold() for name in files}) < len(self._tensor_data):
            tags = ", ".join(self._tensor_data)
            raise FileError(f"two of the tags {tags} would name one file, at least on Windows")
        write_together({Path(outdir, name): data for name, data in files.items()})

    def save(self, path: FilePath, external_weights: bool = False) -> None:
        """Write the `.pte`. `external_weights` puts all weights in a `.ptd` of the same stem."""
        require_path(path)
        if not external_weights:
            return write_together({path: self._files()[0]})
        data_path = os.path.splitext(path)[0] + ".ptd"
        if data_path == os.fspath(path):
            raise FileError(f"cannot write both the program and its weights to {data_path}")
        self._require_unchanged()
        data, mark = marked(self._files_with_external_weights()[1])
        pte, _ = self._files_with_external_weights(mark)
        return write_together({data_path: data, path: pte})

    def without_weights(self) -> ProgramFile:
        """The program as a reader would see it were its weights external. This is small."""
        return ProgramFile(bytes(self._files_with_external_weights()[0]), "the exported program")

    def _require_unchanged(self) -> None:
        for loans in self._loans:
            loans.require_unchanged()

    def _files(self) -> tuple[Cord, dict[str, Cord]]:
        self._require_unchanged()
        return serialize_for_executorch(
            self._emitter_output, self._config, FlatTensorSerializer(), self._named_data
        )

    def _files_with_external_weights(self, mark: bytes = b"") -> tuple[Cord, Cord]:
        storage, store, tag = self._emission.storage, self._named_data, DEFAULT_EXTERNAL_TAG
        weights = [item for item in storage.stored.values() if item.trainable or not item.mutable]
        output = move_out(self._emission.output, {item.name: tag for item in weights if item.name})
        entries = dict(store.pte_data)
        for tagged in store.external_data.values():
            entries |= tagged
        inside = {MARK_KEY: DataEntry(len(store.buffers), 1, None)} if mark else {}
        store = NamedDataStoreOutput([*store.buffers, mark], inside, {tag: entries})
        pte, files = serialize_for_executorch(output, self._config, FlatTensorSerializer(), store)
        return pte, files[tag]

    def _configured_tags(self) -> dict[str, str]:
        choice, tags = self._config.external_constants, {}
        tag: Any
        for node, item in self._emission.storage.stored.items():
            if item.name is None or (item.mutable and not item.trainable):
                continue
            if item.trainable:
                tag = self._config.external_mutable_weights and DEFAULT_EXTERNAL_TAG
            else:
                tag = choice(node) if callable(choice) else choice and DEFAULT_EXTERNAL_TAG
            if tag := tag or node.meta.get(CONSTANT_TAG):
                tags[item.name] = tag
        return tags


def _file_name(tag: str) -> str:
    name = tag if tag.endswith(".ptd") else f"{tag}.ptd"
    if Path(name).name != name:
        raise FileError(f"the tag {tag!r} names a file, so it cannot hold a folder")
    return name
