"""The compiler's passes, in order: graph, schedule, emit."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from rushlight.compiler.algorithms import CPU
from rushlight.compiler.artifact import Artifact, Entry, Slot
from rushlight.compiler.emit.entries import Emitter, EntryWriter
from rushlight.compiler.emit.hosted import HostedWriter
from rushlight.compiler.emit.objects import assembly, object_code
from rushlight.compiler.emit.stack import stack_bytes
from rushlight.compiler.graph.lifting.lifter import lift
from rushlight.compiler.graph.method import Method, stored_sources
from rushlight.compiler.graph.passes.attention import recognise_attention
from rushlight.compiler.graph.passes.canonicalise import canonicalise
from rushlight.compiler.graph.passes.constants import find_constants
from rushlight.compiler.graph.passes.contractions import find_contractions, multiply_integers
from rushlight.compiler.graph.passes.fusion import fuse_epilogues, inline_pointwise
from rushlight.compiler.graph.passes.integer_storage import keep_integers
from rushlight.compiler.graph.passes.neighbours import fuse_norms, fuse_rotations
from rushlight.compiler.graph.passes.siblings import merge_siblings
from rushlight.compiler.graph.verify import GraphVerifier, VerificationError
from rushlight.compiler.schedule.algorithm import Algorithm
from rushlight.compiler.schedule.chooser import choose_algorithms
from rushlight.compiler.schedule.launches import Launcher
from rushlight.compiler.schedule.memory import plan_weights
from rushlight.compiler.schedule.passes.budget import fit
from rushlight.compiler.schedule.passes.depth_first import fuse_depth_first
from rushlight.compiler.schedule.passes.folding import fold_constants
from rushlight.compiler.schedule.passes.in_place import update_in_place
from rushlight.compiler.schedule.passes.layout import lay_out
from rushlight.compiler.schedule.passes.metering import check_memory, meter
from rushlight.compiler.schedule.passes.requantization import simplify_requantization
from rushlight.compiler.schedule.passes.row_fusion import fuse_rows
from rushlight.compiler.schedule.passes.sharing import share_operands, share_tables
from rushlight.compiler.schedule.plan import Plan, make_plan
from rushlight.compiler.schedule.verify import verify_plan
from rushlight.compiler.target import Target
from rushlight.errors import InputError
from rushlight.formats.pte import ProgramFile
from rushlight.limits import Limits

_DEFAULTS = Limits()


@dataclass
class Job:
    """What is asked for, and then what the passes have made so far."""

    file: ProgramFile
    target: Target
    limits: Limits = _DEFAULTS
    skip: Collection[str] = ()
    """Optional passes and algorithms to leave out."""
    shown: Collection[str] = ()
    """The passes whose results go to `show`, each with its name."""
    show: Callable[[str, str], None] = print
    traced: bool = False
    """Each method records when its kernels end."""
    hosted: bool = False
    """Python will run the methods, so they poll for signals and check their demand for memory."""
    packer: Target | None = None
    """Runs `prepare`, if the methods are for a library on another device."""
    prefix: str = ""
    arena_limit: int | None = None

    methods: list[Method] = field(default_factory=list)
    prepare: Method = field(default_factory=lambda: Method("(prepare)", [], Slot.FIRST_FREE))
    """What runs once, at load."""
    weight_bytes: int = 0
    plans: list[Plan] = field(default_factory=list)
    """One for each method, and the last for `prepare`."""
    entries: list[Entry] = field(default_factory=list)
    emitters: list[Emitter] = field(default_factory=list)
    """For the target, and then for any packer."""
    objects: list[bytes] = field(default_factory=list)

    @cached_property
    def launcher(self) -> Launcher:
        return Launcher(CPU, self.target)

    def __str__(self) -> str:
        """The latest form of the program."""
        if self.objects:
            return assembly(str(self.emitters[0].module), self.target)
        if self.emitters:
            return str(self.emitters[0].module)
        return "\n".join(map(str, self.plans or (self.prepare, *self.methods)))


class Pass(NamedTuple):
    name: str
    run: Callable[[Job], None]
    optional: bool = False
    when: Callable[[Job], bool] = lambda job: True
    parts: Sequence[Algorithm] = ()
    """They may be shown or skipped by their own names."""


def _each(rewrite: Callable[[Method], None]) -> Callable[[Job], None]:
    def run(job: Job) -> None:
        for method in job.methods:
            rewrite(method)

    return run


def _each_for_target(rewrite: Callable[[Method, Target], None]) -> Callable[[Job], None]:
    return lambda job: _each(lambda method: rewrite(method, job.target))(job)


def _has_room(job: Job) -> bool:
    return not job.target.machine.spares_memory


def _is_unlimited(job: Job) -> bool:
    """With a limit on the arena, the row tiles are chosen to fit it, and not for speed."""
    return job.arena_limit is None


def _choose_algorithms(job: Job) -> None:
    allowed = [each for each in CPU.algorithms if each.name not in job.skip]
    choose_algorithms(job.methods, allowed, job.target)


def _meter(job: Job) -> None:
    for method in (job.prepare, *job.methods):
        meter(method, job.limits, job.target, job.file.name)


def _plan_weights(job: Job) -> None:
    job.weight_bytes = plan_weights(job.methods, job.target.alignment)


def _fit_arena(job: Job) -> None:
    if job.arena_limit is not None:
        for method in job.methods:
            fit(method, job.launcher, job.arena_limit)


def _plan(job: Job) -> None:
    job.plans = [make_plan(method, job.launcher) for method in job.methods]
    packer = Launcher(CPU, job.packer) if job.packer else job.launcher
    job.plans.append(make_plan(job.prepare, packer))


def _check_memory(job: Job) -> None:
    check_memory(job.file, job.plans, job.weight_bytes, job.limits)


def _emit(job: Job) -> None:
    job.emitters = [Emitter(each, job.traced) for each in (job.target, job.packer) if each]
    writer = HostedWriter if job.hosted else EntryWriter
    for number, plan in enumerate(job.plans[:-1]):
        symbol = f"{job.prefix}method_{number}"
        job.entries.append(writer(job.emitters[0], plan, symbol).write())
        if job.packer:  # it stays inside the library that it is linked in
            job.emitters[0].module.get_global(symbol).linkage = "hidden"
    job.entries.append(EntryWriter(job.emitters[-1], job.plans[-1], "prepare").write())


def _assemble(job: Job) -> None:
    job.objects = [object_code(each.module, each.target) for each in job.emitters]


GRAPH = (
    Pass("lift", lambda job: job.methods.extend(lift(job.file, job.limits))),
    Pass("canonicalise", _each(canonicalise), optional=True),
    Pass("keep_integers", _each(keep_integers), optional=True),
    Pass("find_constants", _each(find_constants)),
    Pass("recognise_attention", _each(recognise_attention), optional=True),
    Pass("inline_pointwise", _each(inline_pointwise), optional=True),
    Pass("fuse_rotations", _each(fuse_rotations), optional=True),
    Pass("fuse_epilogues", _each(fuse_epilogues), optional=True),
    Pass("fuse_norms", _each(fuse_norms), optional=True),
    Pass("merge_siblings", _each(merge_siblings), optional=True, when=_has_room),
    Pass("find_contractions", _each(find_contractions)),
    Pass("multiply_integers", _each(multiply_integers), optional=True),
)
SCHEDULE = (
    Pass("choose_algorithms", _choose_algorithms, parts=CPU.algorithms),
    Pass("simplify_requantization", _each(simplify_requantization), optional=True),
    Pass("share_operands", _each(share_operands), optional=True),
    Pass("share_tables", _each(share_tables), optional=True),
    Pass("update_in_place", _each(update_in_place), optional=True),
    Pass("fold_constants", lambda job: fold_constants(job.methods, job.prepare)),
    Pass("lay_out", lambda job: lay_out(job.methods, job.prepare)),
    Pass("fuse_depth_first", _each_for_target(fuse_depth_first), optional=True, when=_is_unlimited),
    Pass("fuse_rows", _each_for_target(fuse_rows), optional=True, when=_is_unlimited),
    Pass("meter", _meter),
    Pass("plan_weights", _plan_weights),
    Pass("fit_arena", _fit_arena),
    Pass("plan", _plan),
    Pass("check_memory", _check_memory),
)
EMIT = (Pass("emit", _emit), Pass("assemble", _assemble))
PASSES = (*GRAPH, *SCHEDULE, *EMIT)
_SWITCHES: list[Pass | Algorithm] = [*PASSES, *CPU.algorithms]
OPTIONAL = [each.name for each in _SWITCHES if each.optional]


def run(job: Job, passes: Sequence[Pass]) -> Job:
    _require_among(job.skip, OPTIONAL, "skipped")
    _require_among(job.shown, [*(each.name for each in _SWITCHES), "all"], "shown")
    verifier = GraphVerifier() if os.environ.get("RUSHLIGHT_VERIFY") == "1" else None
    for step in passes:
        if step.name in job.skip or not step.when(job):
            continue
        step.run(job)
        if verifier or job.shown:
            for method in (job.prepare, *job.methods):
                method.name_steps()
        if {"all", step.name, *(each.name for each in step.parts)}.intersection(job.shown):
            job.show(step.name, str(job))
        if verifier and step not in EMIT:
            _verify(job, verifier, step.name)
    return job


def _require_among(names: Collection[str], known: Sequence[str], verb: str) -> None:
    if unknown := sorted(set(names).difference(known)):
        raise InputError(f"only {', '.join(known)} can be {verb}, not {', '.join(unknown)}")


def _verify(job: Job, verifier: GraphVerifier, name: str) -> None:
    try:
        verifier.verify(job.prepare)
        loaded = job.prepare.tensors
        for method in job.methods:
            verifier.verify(method, loaded)
        for plan in job.plans:
            verify_plan(plan)
    except VerificationError as error:
        error.add_note(f"after {name}")
        raise


def artifact_of(job: Job) -> Artifact:
    *entries, preparation = job.entries
    methods = {method.name: entry for method, entry in zip(job.methods, entries, strict=True)}
    facts = stored_sources(job.prepare), job.weight_bytes, job.file.metadata.properties
    return Artifact((job.objects[0],), methods, preparation, *facts, job.target.name)


def compile_program(file: ProgramFile, target: Target, **options: Any) -> Artifact:
    """The options are those of `Job`."""
    return artifact_of(run(Job(file, target, **options), PASSES))


def compile_for_device(
    file: ProgramFile,
    target: Target,
    host: Target,
    prefix: str,
    arena_limit: int | None = None,
    limits: Limits = _DEFAULTS,
) -> tuple[Artifact, Artifact]:
    """The methods for `target`, and an artifact whose `prepare` packs their weights on `host`.

    The methods' symbols start with `prefix`. They trade speed for memory as far as needed, or
    possible, to keep within `arena_limit`.
    """
    # The tiles of constant contractions are chosen in the target's lanes.
    packer = host._replace(lanes=target.lanes)
    job = Job(file, target, limits, packer=packer, prefix=prefix, arena_limit=arena_limit)
    run(job, PASSES)
    stack = stack_bytes(job.emitters[0].module, target) if target.bare_metal else 0
    artifact = artifact_of(job)
    packing = artifact._replace(objects=(job.objects[1],), methods={})
    return artifact._replace(stack_bytes=stack), packing
