"""Loading a new program, so that what `load` would refuse is refused at export."""

import os
import tempfile
import warnings

from rushlight.compiler import check_program
from rushlight.errors import ExportWarning, UnsupportedError
from rushlight.exir import ExecutorchProgramManager
from rushlight.runtime import Model
from rushlight.runtime.callbacks import is_supplied
from rushlight.runtime.model import load_uncached


def check_loading(program: ExecutorchProgramManager) -> bool:
    """Compile without the weights. Can the program run here, with nothing more from its user?"""
    callbacks = check_program(program.without_weights())
    missing = {
        (each.name.partition(".")[0], each.payload is not None): None
        for each in callbacks
        if not is_supplied(each)
    }
    for name, is_backend in missing:
        kind, call = (
            ("backend", "register_backend")
            if is_backend
            else ("custom operator", "register_operator")
        )
        warnings.warn(
            f"The file needs the {kind} {name!r}. It loads only after "
            f"rushlight.runtime.{call}({name!r}, ...), so its answers have not been checked.",
            ExportWarning,
            stacklevel=3,
        )
    return not missing


def loaded(program: ExecutorchProgramManager) -> Model | None:
    """None if the program is sound, but has a part that only its user or its device can run."""
    try:
        # From a file, whose pages are let go as they are packed, to spare one copy of the weights.
        with tempfile.TemporaryDirectory(prefix="rushlight-") as folder:
            program.save(path := os.path.join(folder, "the exported program"))
            return load_uncached(path)
    except UnsupportedError:
        is_supplied_here = check_loading(program)  # which words a refusal without the path
        if is_supplied_here and not program.delegation:
            raise
        return None
