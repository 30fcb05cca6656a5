"""The plan: a method as launches of kernels, the buffers that they use, and control flow."""

from collections.abc import Sequence
from typing import NamedTuple

from rushlight.compiler.graph.method import Effect, Method, Step, Store
from rushlight.compiler.schedule.fusion_group import FusionGroup
from rushlight.compiler.schedule.kernel import Kernel
from rushlight.compiler.schedule.launches import Launch, Launcher
from rushlight.compiler.schedule.memory import Arena, weights_of
from rushlight.formats.container import round_up


class Dispatch(NamedTuple):
    """Launches that the threads share out together."""

    source: Step
    """The step of the graph that the first of them carries out."""
    launches: list[Launch]
    backwards: bool
    """Its tasks must run from the last to the first."""

    def __str__(self) -> str:
        return "\n  with ".join(map(str, self.launches))


class Plan(NamedTuple):
    method: Method
    steps: list[Dispatch | Effect]
    arena: Arena
    scratch_bytes: int

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in _launches(self.steps)]

    @property
    def weight_bytes(self) -> int:
        return sum(buffer.size for buffer in weights_of(self.method))

    def __str__(self) -> str:
        sizes = (
            f"arena {self.arena.size}, scratch {self.scratch_bytes}, weights {self.weight_bytes}"
        )
        return "\n  ".join([f"{self.method.name}: bytes of {sizes}", *map(str, self.steps)])


def make_plan(method: Method, launcher: Launcher) -> Plan:
    """A margin goes with the interior, so that each core fills the lines that it will read."""
    target, launches = launcher.target, launcher.launches_of(method)
    arena = Arena(method, launches, target)
    steps: list[Dispatch | Effect] = []
    for step in method.steps:
        for launch in launches[step]:
            last = steps[-1] if steps else None
            if target.threaded and isinstance(last, Dispatch) and launch.may_join(last.launches[0]):
                last.launches.append(launch)
            else:
                steps.append(Dispatch(step, [launch], step in arena.backwards))
        if isinstance(step, Effect) and not isinstance(step, FusionGroup | Store):
            steps.append(step)
    scratch = max((launch.kernel.scratch_bytes for launch in _launches(steps)), default=0)
    return Plan(method, steps, arena, round_up(scratch, target.alignment))


def _launches(steps: Sequence[Dispatch | Effect]) -> list[Launch]:
    return [launch for step in steps if isinstance(step, Dispatch) for launch in step.launches]
