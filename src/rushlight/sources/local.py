"""Models in the user's own files."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.export import ExportedProgram

from rushlight.errors import ExportError, FileError, FormatError
from rushlight.sources.source import Source


def from_archive(path: Path) -> Source:
    """What `torch.export.save` wrote."""
    _require_file(path)
    try:
        return Source(torch.export.load(path))
    except Exception as error:
        raise FormatError(
            f"torch {torch.__version__} cannot load {path}: it is damaged, "
            "or was not written by this version's torch.export.save"
        ) from error


def from_function(path: Path, name: str) -> Source:
    """Run a Python file, and call its function of that name."""
    _require_file(path)
    path = path.absolute()
    # As when it runs as a script, the file can import its neighbours.
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location("rushlight_source", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _blaming(path):
        spec.loader.exec_module(module)
    function = getattr(module, name, None)
    if not callable(function):
        raise ExportError(f"{path} has no function named {name!r}")
    with _blaming(path):
        result = function()

    match result:
        case ExportedProgram() | {}:
            return Source(result)
        case (torch.nn.Module() as model, inputs, *rest) if len(rest) <= 1:
            dynamic_shapes = rest[0] if rest else None
            if isinstance(inputs, Mapping):
                return Source(model, (), dict(inputs), dynamic_shapes)
            args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
            return Source(model, args, None, dynamic_shapes)
    raise ExportError(
        f"{name}() returned a {type(result).__name__}; it must return (module, example_inputs), "
        "(module, example_inputs, dynamic_shapes) or an ExportedProgram"
    )


def _require_file(path: Path) -> None:
    if not os.path.isfile(path):
        raise FileError(f"cannot read {path}: there is no such file")


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Report a failure of the user's code at its last line in their file."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}:{lines[-1]}" if lines else path
        raise ExportError(f"{place}: {type(error).__name__}: {error}") from error
