"""Samples of a PyTorch model's inputs, from pictures and arrays."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.export import ExportedProgram

from rushlight.cli.calls import read_arguments
from rushlight.compiler.artifact import Port
from rushlight.errors import FileError, InputError
from rushlight.exir import graphs
from rushlight.exir.examples import Axis
from rushlight.exir.ranges.coverage import coverage_of
from rushlight.preprocessing.pictures import FORMATS

_ARRAYS = (".npy", ".npz")
_SUFFIXES = {*_ARRAYS, *(s for s, kind in Image.registered_extensions().items() if kind in FORMATS)}


class Samples:
    """Files are read as they are needed. A folder stands for the pictures and arrays under it.

    Each file is one or more samples, unless it takes several files to give all the inputs.
    """

    def __init__(
        self, program: ExportedProgram, paths: Sequence[Path], properties: Mapping[str, Any]
    ) -> None:
        self._tree, self._properties = program.call_spec.in_spec, properties
        self._examples = [node.meta["val"] for node in graphs.user_inputs(program)]
        declaration = coverage_of(program).declaration
        batches = (Axis(position, 0) for position in range(len(self._examples)))
        self._most_rows = [
            declaration.range_of(axis).maximum if axis in declaration.extents else 0
            for axis in batches
        ]
        self._ports = [
            Port(name, str(example.dtype))
            if torch.is_tensor(example)
            else Port(name, None, value=example)
            for name, example in zip(graphs.input_names(program), self._examples, strict=True)
        ]
        files = [file for path in paths for file in _files_at(path)]
        several = sum(port.dtype is not None for port in self._ports) > 1
        together = several and any(file.suffix.lower() != ".npz" for file in files)
        self._groups = [files] if together else [[file] for file in files]

    def __length_hint__(self) -> int:
        """Unknown, as 0, where a file may hold many."""
        arrays = any(group[0].suffix.lower() in _ARRAYS for group in self._groups)
        return 0 if arrays else len(self._groups)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for group in self._groups:
            arguments = read_arguments(self._ports, group, self._properties)
            columns = list(map(_split, arguments, self._examples, self._most_rows, strict=True))
            counts = {len(c) for c, port in zip(columns, self._ports, strict=True) if port.dtype}
            if len(counts) > 1:
                raise InputError(
                    f"the arrays in {group[0]} hold different numbers of samples: {sorted(counts)}"
                )
            for row in range(max(counts, default=1)):
                args, kwargs = self._tree.unflatten([c[row % len(c)] for c in columns])
                yield (*args, *kwargs.values())


def _files_at(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    named = (each for each in path.rglob("*") if each.suffix.lower() in _SUFFIXES)
    # Hidden files include the "._photo.jpg" that macOS leaves beside a picture.
    shown = (f for f in named if not any(part[0] == "." for part in f.relative_to(path).parts))
    if not (files := sorted(file for file in shown if file.is_file())):
        raise FileError(f"the folder {path} is empty: it has no pictures, .npy or .npz files")
    return files


def _split(array: Any, example: Any, most_rows: int) -> Sequence[Any]:
    """Samples lie along a further first axis, or along the batch axis."""
    if not isinstance(array, np.ndarray):
        return [array]
    if array.ndim == example.dim() + 1:
        return [array[row, ...] for row in range(len(array))]
    if array.ndim != example.dim() or not array.ndim:
        return [array]
    size = example.shape[0]
    if isinstance(size, torch.SymInt):
        size = len(array) if len(array) <= most_rows else size.node.hint
    size = max(size, 1)
    return [array[start : start + size] for start in range(0, len(array), size)]
