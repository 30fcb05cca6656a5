"""Loads and runs damaged programs, under a cap on time and memory, with guards around buffers.

    python tests/files/fuzz.py --count 100000

A mutant depends only on its number, so `--first N --count 1` repeats one. It may be refused, stop
with an error, or run. Anything else is a fault, and makes the exit status 1.
"""

import argparse
import ctypes
import faulthandler
import gc
import math
import mmap
import os
import pickle
import re
import resource
import signal
import sys
import tarfile
import traceback
from collections import Counter
from contextlib import suppress
from hashlib import sha256
from itertools import count
from pathlib import Path
from random import Random
from unittest.mock import patch
from zlib import crc32

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from files import mutations
from files.invention import invented_call, invented_layer

import rushlight
from rushlight.cli import page
from rushlight.cli.summary import summarize
from rushlight.compiler import pipeline
from rushlight.compiler.artifact import Slot
from rushlight.compiler.schedule import memory, plan
from rushlight.formats.pte import ProgramFile
from rushlight.formats.scalar_types import dtype_named
from rushlight.runtime import compiling, executable, method, program, state
from rushlight.runtime.native import address_of

SECONDS, HEAP = 10, 2 << 30
CELL, CELLS = 1 << 18, 256
LIMITS = rushlight.Limits(memory=CELL, instructions=2000, loop_trips=1000, work=10**7)
OUTCOMES = "refused", "stopped while running", "ran", "fault"
REFUSED, STOPPED, RAN, FAULT = range(4)


class Cells:
    """Room for buffers, each of which touches unreadable memory at one end."""

    at_end = False

    def __init__(self):
        self.bytes = np.frombuffer(mmap.mmap(-1, (2 * CELLS + 1) * CELL), np.uint8)
        self.taken = count()
        for start in range(0, self.bytes.size, 2 * CELL):
            guard = ctypes.c_void_p(address_of(self.bytes) + start)
            assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(CELL), 0) == 0

    def offset(self, size):
        return (2 * next(self.taken) + 1) * CELL + (CELL - size) * Cells.at_end

    def allocate(self, size):
        assert size <= CELL, "the limit on memory did not hold"
        room = self.bytes[self.offset(size) :][:size]
        room[:] = 0
        return room

    def copy(self, array):
        room = self.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        room[...] = array
        return room

    def plan(self, buffers):
        self.taken = count()
        for buffer in buffers:
            buffer.offset = self.offset(buffer.size)
        return sum(buffer.size for buffer in buffers)


class Harness:
    """The product's own loading and calling, with each of its buffers moved into a cell."""

    def __init__(self):
        self.arena, self.weights, self.others = Cells(), Cells(), Cells()
        self.artifacts, self.objects = {}, {}
        self._compile, self._lift = pipeline.compile_program, pipeline.lift
        self._object_code, self._read = pipeline.object_code, program.Program.read
        for owner, name, replacement in (
            (plan, "Arena", self._plan_arena),
            (pipeline, "verify_plan", lambda plan: None),  # the cells lie outside the arena
            (pipeline, "plan_weights", self._plan_weights),
            (pipeline, "object_code", self._remembered_object),
            (pipeline, "compile_program", self._remembered_artifact),
            (program, "cached", lambda source, options, build: build()),
            (compiling, "compile_frugally", lambda build: build()),
            (program.Program, "read", lambda *given: self._source(self._read(*given))),
            *((module, "allocate", self._allocate) for module in (executable, state, method)),
            (method, "_blank_maker", self._blank_maker),
        ):
            patch.object(owner, name, replacement).start()

    def _plan_arena(self, *given):
        arena = memory.Arena(*given)
        arena.size = self.arena.plan(list(arena.first))
        return arena

    def _plan_weights(self, methods, *_):
        buffers = list({each: None for m in methods for each in memory.weights_of(m)})
        for buffer in buffers:
            buffer.slot = Slot.WEIGHTS
        return self.weights.plan(buffers)

    def _allocate(self, size, purpose, *_):
        planned = {"activations": self.arena, "the weights": self.weights}.get(purpose)
        return planned.bytes if planned else self.others.allocate(size)

    def _source(self, stored):
        return memoryview(self.others.copy(np.frombuffer(stored, np.uint8)))

    def _blank_maker(self, port):
        dtype = dtype_named(port.dtype)
        room = self.others.allocate(math.prod(port.shape) * dtype.itemsize).view(dtype)
        return lambda: room.reshape(port.shape)

    def _remembered_object(self, module, target):
        if (key := hash(str(module))) not in self.objects:
            self.objects[key] = self._object_code(module, target)
        return self.objects[key]

    def _remembered_artifact(self, file, target, **options):
        """Most mutants that survive lifting give a graph that has been compiled already."""
        methods = self._lift(file, LIMITS)
        operators = [each.operators for each in file.program.execution_plan]
        text = f"{operators}{[(str(m), m.signature[:3], m.states) for m in methods]}"
        key = sha256(re.sub(r" at 0x\w+|  # .*?\\n", "", text).encode()).digest()
        if key not in self.artifacts:
            Cells.at_end, pipeline.lift = key[0] % 3 > 0, lambda *_: methods
            self.artifacts[key] = self._compile(file, target, **options)
        artifact = self.artifacts[key]
        signed = {m.name: artifact.methods[m.name]._replace(signature=m.signature) for m in methods}
        return artifact._replace(methods=signed, properties=file.metadata.properties)

    def outcome(self, files, random):
        self.others.taken = count()
        if crc32(files[0]) % 8 == 0:
            with suppress(rushlight.Error):
                page.render(file := ProgramFile(files[0], "mutant"), summarize(file))
        try:
            model = rushlight.load(files[0], 1, files[1:] or None, limits=LIMITS)
        except rushlight.Error:
            return REFUSED
        pickle.dumps(model.properties)
        Cells.at_end, outcome = random.random() < 0.7, STOPPED
        for each in model.methods.values():
            for wild in (False, True):
                inputs = [self._input(port, random, wild) for port in each.signature.inputs]
                try:
                    each.structure(each.execute(inputs))
                    outcome = RAN
                    each(*inputs)
                except rushlight.Error:
                    pass
        return outcome

    def _input(self, port, random, wild):
        if port.dtype is None:
            return port.value
        bounds = zip(port.minimum, port.shape, strict=True)
        shape = [random.choice([low, high, min(low + 2, high)]) for low, high in bounds]
        dtype = dtype_named(port.dtype)
        numbers = mutations.EDGES if dtype.kind in "iub" else mutations.FLOATS
        drawn = random.choices(numbers if wild else [0, 1, 1, 2], k=13)
        return self.others.copy(np.resize(np.array(drawn).astype(dtype), shape))


def read_seeds():
    with tarfile.open(Path(__file__).with_name("seeds.tar.xz")) as tar:
        files = {entry.name: tar.extractfile(entry).read() for entry in tar}
    return [
        (name, data, pickle.dumps(mutations.Parts.of(data)), files.get(name[:-1] + "d"))
        for name, data in files.items()
        if name.endswith(".pte")
    ]


def mutant(seeds, random):
    # Those with several parts have more to damage.
    weights = [4 if name.startswith(("xnnpack", "external")) else 1 for name, *_ in seeds]
    while True:
        if (lot := random.random()) < 0.12:
            name, data = invented_layer(random) if lot < 0.003 else invented_call(random)
            return name, [data]
        ((name, data, parts, external),) = random.choices(seeds, weights)
        by_bytes = random.random() < 0.5
        try:
            if external and random.random() < 0.7:
                damage = mutations.damaged_bytes if by_bytes else mutations.damaged_layouts
                return name, [data, damage(external, random)]
            if by_bytes:
                data = mutations.damaged_bytes(data, random)
            else:
                data = mutations.damaged_structure(parts, random)
        except mutations.Unwritable:
            continue
        return name, [data, *filter(None, [external])]


def work(harness, seeds, numbers, shared):
    """In a child process, which a crash or the timer ends."""
    resource.setrlimit(resource.RLIMIT_DATA, (HEAP, HEAP))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for number in numbers:
        shared["current"][0], random = number, Random(number)
        name, files = mutant(seeds, random)
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        compiled = len(harness.objects)
        try:
            outcome = harness.outcome(files, random)
        except Exception as error:
            outcome, frames = FAULT, traceback.extract_tb(error.__traceback__)
            where = " < ".join(f"{Path(f.filename).stem}:{f.lineno}" for f in frames[:-6:-1])
            print(f"mutant {number} of {name}: {error!r:.140} in {where}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        shared["outcomes"][outcome] += 1
        if number % 5000 == 4999:
            print(f"{number + 1:,} so far: {shared['outcomes']}", file=sys.stderr, flush=True)
        shared["compiled"][0] += len(harness.objects) - compiled


def fuzz(first, total):
    np.seterr(all="ignore")
    harness, seeds, end = Harness(), read_seeds(), first + total
    words = np.frombuffer(mmap.mmap(-1, 8 * 6), np.int64)
    shared = {"current": words[:1], "compiled": words[1:2], "outcomes": words[2:]}
    name, data, *_ = seeds[0]
    assert harness.outcome([data], Random(0)) == RAN, name  # and everything is imported
    gc.freeze()
    gc.set_threshold(20_000, 50, 1000)
    while first < end:
        if (child := os.fork()) == 0:
            try:
                work(harness, seeds, range(first, end), shared)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status:
            number = int(shared["current"][0])
            print(f"mutant {number} of {mutant(seeds, Random(number))[0]}: exit status {status}")
            shared["outcomes"][FAULT] += 1
        sys.stdout.flush()
        first = int(shared["current"][0]) + 1
    counts = Counter(dict(zip(OUTCOMES, shared["outcomes"].tolist(), strict=True)))
    print(*(f"{n} {what}" for what, n in counts.items()), sep=", ", end="; ")
    print(f"{shared['compiled'][0]} compiled by LLVM; {os.times().children_user:.0f} CPU-seconds")
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100_000)
    options = parser.parse_args()
    sys.exit(fuzz(options.first, options.count)["fault"] > 0)
