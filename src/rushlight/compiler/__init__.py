"""A program to an artifact for a target. It does no I/O.

`pipeline` is the place to start reading. This module imports none of it, since a load from the
cache needs only `artifact`, `support` and `target`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rushlight.compiler.artifact import Callback
    from rushlight.formats.pte import ProgramFile


def check_program(file: ProgramFile) -> list[Callback]:
    """Raise what a load would, and give the delegates and custom operators that it would need."""
    from rushlight.compiler.pipeline import compile_program
    from rushlight.compiler.target import host_target
    from rushlight.limits import chosen_limits

    artifact = compile_program(file, host_target(None), limits=chosen_limits(), makes_code=False)
    return [each for entry in artifact.methods.values() for each in entry.callbacks]
