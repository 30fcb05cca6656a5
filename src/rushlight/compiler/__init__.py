"""A program to an artifact for a target. It does no I/O.

`pipeline` is the place to start reading. This module imports none of it, since a load from the
cache needs only `artifact`, `support` and `target`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rushlight.formats.pte import ProgramFile


def check_program(file: "ProgramFile") -> None:
    """Raise `UnsupportedError`, naming every operator that cannot run."""
    from rushlight.compiler.lifting.lifter import lift
    from rushlight.limits import chosen_limits

    lift(file, chosen_limits())
