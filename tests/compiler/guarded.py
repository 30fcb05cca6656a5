"""Runs a program with an unreadable page against every buffer, so a stray access is a crash.

Threads are played by one, which takes their shares in a shuffled order, each with spoiled scratch.
So a task that depends on another gives a wrong answer every time.
"""

import ctypes
import math
import mmap
import random
from itertools import pairwise

import numpy as np

from rushlight.compiler import pipeline
from rushlight.compiler.artifact import Slot
from rushlight.compiler.schedule.memory import weights_of
from rushlight.formats.pte import ProgramFile
from rushlight.formats.scalar_types import dtype_named
from rushlight.runtime.callbacks import current_shape
from rushlight.runtime.executable import failure
from rushlight.runtime.native import Library, address_of

_libc = ctypes.CDLL(None)
_Parallel, _Kernel = (ctypes.CFUNCTYPE(*[ctypes.c_int64] * words) for words in (5, 6))


class Guarded:
    """`at_end` says which end of each buffer touches the guard.

    Unless its buffers lie `apart`, the arena is as it was planned, with one guard for all.
    """

    def __init__(self, program, target, at_end, threads=1, apart=True, skip=()):
        self._at_end, self._threads, self._maps = at_end, threads, []
        self._parallel, self._random = _Parallel(self._share_out), random.Random(0)
        file = ProgramFile(program, "guarded")
        target = target._replace(machine=target.machine._replace(sharing_instructions=0))
        job = pipeline.Job(file, target, skip=skip)
        pipeline.run(job, (*pipeline.GRAPH, *pipeline.SCHEDULE))
        weights = {each for method in job.methods for each in weights_of(method)}
        activations = [each for plan in job.plans for each in plan.arena.first if apart]
        for buffer in (*weights, *activations):
            buffer.offset = address_of(self._allocate(buffer.size))
        artifact = pipeline.artifact_of(pipeline.run(job, pipeline.EMIT))
        self._entry, self._apart = artifact.methods["forward"], apart
        self.kernels = self._entry.kernels
        self._library = Library(*artifact.objects)
        context = self._context(artifact.prepare)
        for slot, source in artifact.sources.items():
            stored = np.frombuffer(file.data, np.uint8, source.size, source.offset)
            context[slot] = address_of(self._copy(stored))
        self._run(artifact.prepare, context)

    def _allocate(self, size):
        room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
        pages[:] = 0xFF  # NaN, so that reading what nothing wrote shows
        self._maps.append(pages)
        for offset in (0, mmap.PAGESIZE + room):
            guard = ctypes.c_void_p(address_of(pages) + offset)
            assert _libc.mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        start = mmap.PAGESIZE + (room - size) * self._at_end
        return pages[start : start + size]

    def _copy(self, array):
        copy = self._allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    def _context(self, entry):
        context = np.zeros(entry.slots, np.int64)  # so offsets are addresses
        self._scratch = self._allocate(entry.scratch_bytes)
        context[Slot.SCRATCH] = address_of(self._allocate(entry.scratch_bytes))
        context[Slot.ARENA] = 0 if self._apart else address_of(self._allocate(entry.arena_bytes))
        context[Slot.THREADS] = self._threads
        context[Slot.PARALLEL] = ctypes.cast(self._parallel, ctypes.c_void_p).value
        return context

    def _share_out(self, context, kernel, table, tasks):
        count = min(tasks, 2 * self._threads)
        shares = list(pairwise(tasks * n // count for n in range(count + 1)))
        for share in self._random.sample(shares, count):
            self._scratch[:] = 0xFF
            _Kernel(kernel)(context, table, *share, address_of(self._scratch))
        return 0

    def _run(self, entry, context):
        status = self._library.function(entry.symbol, 1)(address_of(context))
        if status:
            raise failure(entry, status, context)

    def __call__(self, inputs, result_shapes):
        """Buffers that the caller owns get exactly the sizes of this call."""
        signature, context = self._entry.signature, self._context(self._entry)
        for port, array in zip(signature.inputs, inputs, strict=True):
            context[port.slot] = address_of(self._copy(array))
            for slot, size in zip(port.size_slots, array.shape, strict=True):
                if slot is not None:
                    context[slot] = size
        results = []
        for port, shape in zip(signature.outputs, result_shapes, strict=True):
            dtype = dtype_named(port.dtype)
            results.append(self._allocate(math.prod(shape) * dtype.itemsize).view(dtype))
            context[port.slot] = address_of(results[-1])
        self._run(self._entry, context)
        ports = zip(results, signature.outputs, strict=True)
        return [result.reshape(current_shape(port, context)).copy() for result, port in ports]
