"""The steps of a build: compile, pack the weights here, add the interface, and package."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from rushlight.compiler.artifact import Artifact
from rushlight.compiler.emit.objects import object_code
from rushlight.compiler.pipeline import compile_for_device
from rushlight.errors import FileError, InputError, UnsupportedError
from rushlight.formats.files import FilePath, require_path, write_together
from rushlight.runtime.executable import Executable
from rushlight.runtime.external import DataSources
from rushlight.runtime.program import Program
from rushlight.standalone.functions import Functions
from rushlight.standalone.instance import Layout
from rushlight.standalone.interface import describe
from rushlight.standalone.library import Files, Library, Platform
from rushlight.standalone.names import library_name
from rushlight.standalone.platforms import choose
from rushlight.standalone.threads import add_threads
from rushlight.standalone.tools import MARK, require_extra

_BINARY = (".a", ".so", ".dylib", ".wasm")


class Report(NamedTuple):
    name: str
    """Starts the name of each file and function."""
    target: str
    cpu: str
    files: list[Path]
    code_bytes: int
    """Instructions, with their tables and messages."""
    weight_bytes: int
    instance_bytes: int
    """The memory of one instance, which includes its state."""
    state_bytes: int
    argument_bytes: int
    """The inputs and results of the method that has the most, which the caller holds."""


def build(
    model: FilePath,
    target: str,
    folder: FilePath,
    *,
    cpu: str | None = None,
    name: str | None = None,
    data: DataSources = None,
) -> Report:
    """Write a library for one of `PLATFORMS` into a folder. `name` defaults to the file's stem."""
    require_path(model, "the model")
    require_path(folder, "the folder")
    platform, kernels = choose(target, cpu)
    if name is not None and name != library_name(name):
        raise InputError(f"{name!r} is not safe as a library's name; {library_name(name)!r} is")
    name = name or library_name(Path(model).stem)
    require_extra()
    program = Program(model, data)
    artifact, packing = compile_for_device(program.file, kernels, program.target, f"{name}.")
    interface = describe(name, artifact)
    layout = Layout(interface)
    _require_buildable(program.name, artifact, layout, platform)

    weights = Executable(packing, program.read, program.threads).weights
    stored = {
        state.initial: program.read(state.initial) for state, _ in layout.states if state.initial
    }
    initial = {source: data for source, data in stored.items() if np.asarray(data).any()}
    program.require_data_used()
    functions = Functions(interface, layout, platform.least)
    if kernels.threaded:
        add_threads(functions)
    functions.add_all(kernels, weights.data, initial)
    code = [*artifact.objects, object_code(functions.module, platform.least)]
    with tempfile.TemporaryDirectory(prefix="rushlight-") as scratch:
        objects = []
        for number, contents in enumerate([*code, functions.data.object_code(platform.least)]):
            objects.append(Path(scratch, f"{name}_{number}.o"))
            objects[-1].write_bytes(contents)
        library = Library(
            interface, layout, platform, kernels, objects, len(weights), artifact.properties
        )
        files = _write(Path(folder), platform.package(library))
    constant_bytes = len(weights) + sum(map(len, initial.values()))
    return Report(
        name=name,
        target=platform.name,
        cpu=kernels.name,
        files=files,
        code_bytes=sum(map(_loaded_bytes, code)) + functions.data.size - constant_bytes,
        weight_bytes=constant_bytes,
        instance_bytes=layout.bytes,
        state_bytes=layout.state_bytes,
        argument_bytes=max(sum(each.bytes for each in call.tensors) for call in interface.calls),
    )


def _require_buildable(model: str, artifact: Artifact, layout: Layout, platform: Platform) -> None:
    if not artifact.methods:
        raise UnsupportedError(f"{model} has no methods")
    outside = {
        f"the {'delegate' if call.payload else 'Python operator'} {call.name}": None
        for entry in artifact.methods.values()
        for call in entry.callbacks
    }
    if outside:
        raise UnsupportedError(
            f"{model} uses {' and '.join(outside)}, which a library cannot hold: "
            "export it with no backend but xnnpack, and with PyTorch's own operators"
        )
    if artifact.weight_bytes > platform.most_weight_bytes:
        raise UnsupportedError(
            f"{model} has {artifact.weight_bytes:,} bytes of weights, and a library for "
            f"{platform.name} holds at most {platform.most_weight_bytes:,}: quantize it"
        )
    if layout.bytes >> 8 * platform.least.word.itemsize - 1:
        raise UnsupportedError(
            f"{model} needs {layout.bytes:,} bytes of memory, which is beyond {platform.name}: "
            "export it with lower maxima"
        )


def _loaded_bytes(code: bytes) -> int:
    """The sections that a device holds, without the symbols and relocations."""
    kept = rb"\.text|\.s?rodata|__text|__const|__literal|CODE|DATA"
    sections = llvm.ObjectFileRef.from_data(code).sections()
    return sum(each.size() for each in sections if re.match(kept, each.name() or b""))


def _write(folder: Path, files: Files) -> list[Path]:
    paths = {folder / name: contents for name, contents in files.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            is_text = path.is_file() and path.suffix not in _BINARY
            if is_text and MARK.encode() not in path.read_bytes():
                raise FileError(
                    f"{path} is not from an earlier build, so it is not replaced: "
                    "choose another folder or name"
                )
    except OSError as error:
        raise FileError(f"cannot write to {folder}: {error.strerror or error}") from error
    write_together(dict(paths.items()), sync=False)
    return list(paths)
