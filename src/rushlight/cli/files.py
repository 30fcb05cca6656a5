"""The files that commands read inputs from and write results to."""

import io
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rushlight.errors import FileError, FormatError, InputError
from rushlight.formats.files import write_atomically


def read_inputs(path: Path, properties: Mapping[str, Any]) -> list[tuple[str | None, np.ndarray]]:
    """The arrays in a file, each with the input's name if the file gives one."""
    if path.suffix.lower() in (".npy", ".npz"):
        return _read_arrays(path)
    from rushlight.preprocessing.pictures import PictureSteps, open_picture

    steps = PictureSteps.from_properties(properties)
    if steps is None:
        raise InputError(
            f"{path} is not a .npy or .npz file, and this model carries no preprocessing for "
            "pictures: save its input with numpy.save"
        )
    return [(None, steps(open_picture(path)))]


def _read_arrays(path: Path) -> list[tuple[str | None, np.ndarray]]:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            arrays = {"arr_0": content} if isinstance(content, np.ndarray) else dict(content)
        # numpy.savez calls unnamed arrays arr_0, arr_1 and so on.
        return [
            (None if re.fullmatch(r"arr_\d+", name) else name, x.astype(x.dtype.newbyteorder("=")))
            for name, x in arrays.items()
        ]
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # NumPy, zipfile and zlib each have their own.
        raise FormatError(
            f"{path} is cut short, or holds something other than NumPy arrays of numbers "
            "(pickles are never loaded)"
        ) from error


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    # Not numpy.savez, which takes arrays named "file" and "allow_pickle" for its own arguments.
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    write_atomically(path, buffer.getvalue())


def check_destination(path: Path, suffix: str, sources: Iterable[Path]) -> None:
    """Refuse, before the work is done, a place that cannot or should not take its result."""
    if path.suffix.lower() != suffix:
        raise FileError(f"cannot write {path}: its name must end in {suffix}")
    if not os.path.isdir(path.parent):
        raise FileError(f"cannot write {path}: there is no folder {path.parent}")
    if os.path.isdir(path):
        raise FileError(f"cannot write {path}: it is a folder")
    if os.path.realpath(path) in map(os.path.realpath, sources):
        raise FileError(f"cannot write {path}: it is also an input")
