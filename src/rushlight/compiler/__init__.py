"""A program to an artifact for a target. It does no I/O.

`pipeline` is the place to start reading. This module imports none of it, since a load from the
cache needs only `artifact`, `support` and the processors' records.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rushlight.compiler.artifact import Callback
    from rushlight.formats.pte import ProgramFile


def check_program(file: ProgramFile) -> list[Callback]:
    """Raise what a load would, and give the delegates and custom operators that it would need."""
    from rushlight.compiler import pipeline
    from rushlight.compiler.graph.method import Call
    from rushlight.compiler.processors import host_target
    from rushlight.limits import chosen_limits

    # By the end of scheduling, a program has been refused if it ever will be.
    job = pipeline.Job(file, host_target(None), chosen_limits())
    methods = pipeline.run(job, (*pipeline.GRAPH, *pipeline.SCHEDULE)).methods
    return [step.callback for each in methods for step in each.steps if isinstance(step, Call)]
