"""The functions that the header declares, in the kernel language, so no C compiler is needed.

They are compiled for the platform's least processor, and refuse one that the kernels outrun.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rushlight.compiler.artifact import ALIGNMENT, Slot, Source
from rushlight.compiler.dtypes import BOOL, INT64, UINT8, UINT32, UINT64, real_type
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer, Variable, stack_array
from rushlight.compiler.emit.language.values import Value, where
from rushlight.compiler.emit.objects import new_module
from rushlight.compiler.graph.primitives.maths import at_most
from rushlight.compiler.target import Target
from rushlight.formats.scalar_types import dtype_named
from rushlight.standalone import messages
from rushlight.standalone.bytewise import clear, copy
from rushlight.standalone.data import Data
from rushlight.standalone.instance import Header, Layout
from rushlight.standalone.interface import STATUS_TEXT, Argument, Call, Interface, Status
from rushlight.standalone.processors import can_run


class Instance(NamedTuple):
    memory: Pointer

    @property
    def header(self) -> Pointer:
        return self.memory.cast(INT64)

    @property
    def context(self) -> Pointer:
        return self.header + Header.CONTEXT

    def address(self, offset: int) -> Value:
        return (self.memory + offset).address().astype(INT64)


class Functions:
    def __init__(self, interface: Interface, layout: Layout, least: Target) -> None:
        self.interface, self.layout, self.target = interface, layout, least
        self.module, self.data = new_module(least), Data(f"{interface.name}.")
        self.exports: list[str] = []
        self._texts: list[Sequence[str]] = [[STATUS_TEXT[Status.OK]]]

    def exported(self, name: str, parameters: int) -> Function:
        symbol = f"{self.interface.name}_{name}"
        self.exports.append(symbol)
        function = Function(self.module, self.target, symbol, parameters, public=True)
        function.llvm.attributes.add("optsize")
        return function

    def add_all(
        self, kernels: Target, weights: memoryview, initial: Mapping[Source, bytes]
    ) -> None:
        self._init(kernels, weights, self._reset(initial))
        self._seed()
        for call in self.interface.calls:
            self._method(call)
        self._status_text()
        self._last_error()

    def _instance(self, function: Function) -> tuple[Instance, Value]:
        """The instance that is the first parameter, and the mark that it has once it is ready."""
        start = (function.parameters[0] + (ALIGNMENT - 1)) & -ALIGNMENT
        mark = start.astype(INT64) ^ zlib.crc32(self.interface.name.encode())
        return Instance(Pointer.at(start, UINT8)), mark

    def ready(self, function: Function) -> Instance:
        refuse(function.parameters[0].eq(0), Status.NULL_POINTER)
        instance, mark = self._instance(function)
        refuse(instance.header[Header.MARK].ne(mark), Status.NOT_READY)
        instance.header[Header.MESSAGE] = 0
        return instance

    def fail(self, instance: Instance, when: Value, status: Status, *text: str | Value) -> None:
        """Return a status with a message, in which numbers alternate with strings."""
        with when.function.when(when):
            instance.header[Header.MESSAGE] = len(self._texts)
            self._texts.append([str(part) for part in (*text, "")[::2]])
            for number, detail in enumerate(text[1::2]):
                assert isinstance(detail, Value)
                instance.context[Slot.DETAIL + number] = detail.astype(INT64)
            when.function.finish(status)

    def _init(self, kernels: Target, weights: memoryview, reset: Function) -> None:
        function, layout = self.exported("init", 2), self.layout
        address, size = function.parameters
        refuse(address.eq(0), Status.NULL_POINTER)
        refuse(unsigned(size) < layout.bytes, Status.WRONG_SIZE)
        refuse((address & 7).ne(0), Status.MISALIGNED)
        instance, mark = self._instance(function)
        instance.header[Header.MARK] = 0
        refuse(~can_run(function, kernels), Status.UNSUPPORTED_CPU)
        clear(instance.memory, layout.first_state)
        clear(instance.memory + layout.scratch, layout.scratch_bytes)
        context = instance.context
        context[Slot.WEIGHTS] = (
            self.data.pointer(function, "weights", weights).address().astype(INT64)
        )
        context[Slot.ARENA] = instance.address(layout.arena)
        context[Slot.SCRATCH] = instance.address(layout.scratch)
        context[Slot.SCRATCH_BYTES], context[Slot.THREADS] = layout.scratch_bytes, 1
        instance.header[Header.MARK] = mark
        function.finish(function.call(reset, address))

    def _reset(self, initial: Mapping[Source, bytes]) -> Function:
        function = self.exported("reset", 1)
        instance = self.ready(function)
        clear(instance.memory + self.layout.first_state, self.layout.state_bytes)
        for number, (state, offset) in enumerate(self.layout.states):
            if state.initial and state.initial in initial:
                contents = self.data.pointer(function, f"state_{number}", initial[state.initial])
                copy(instance.memory + offset, contents, state.size)
        function.finish()
        return function

    def _seed(self) -> None:
        function = self.exported("seed", 2)
        seed = function.parameters[1].astype(UINT32).astype(INT64)
        # The counter moves on by one for each draw, so neighbouring seeds start far apart.
        self.ready(function).context[Slot.SEED] = seed << 31
        function.finish()

    def _method(self, call: Call) -> None:
        function = self.exported(call.name, 1 + sum(2 + each.varies for each in call.tensors))
        instance, given = self.ready(function), iter(function.parameters[1:])
        context, spare = instance.context, self.layout.spare(call)
        passed = [
            _Passed(each, next(given), next(given), next(given) if each.varies else None)
            for each in call.tensors
        ]
        for each in passed:
            self._check(instance, each)
            context[each.argument.port.slot] = each.address.astype(INT64)
        self._check_apart(instance, passed)
        for state in call.entry.states:
            context[state.slot] = instance.address(self.layout.state(call, state))
        for slot, offset in spare.items():
            context[slot] = instance.address(offset)
        self._run(instance, call)

        by_slot = {each.argument.port.slot: each for each in passed}
        for position, result in call.entry.signature.mutations:
            changed = by_slot[call.entry.signature.inputs[position].slot]
            contents = instance.memory + spare[result.slot]
            copy(Pointer.at(changed.address, UINT8), contents, changed.size)
        for argument, _, _, shape in passed:
            if argument.is_output and shape is not None:
                sizes = zip(argument.port.shape, argument.port.size_slots, strict=True)
                for axis, (size, held) in enumerate(sizes):
                    Pointer.at(shape, INT64)[axis] = size if held is None else context[held]
        function.finish()

    def _check(self, instance: Instance, passed: _Passed) -> None:
        (argument, address, size, shape), title = passed, passed.argument.title
        port, needed = argument.port, address.function.constant(argument.bytes)
        self.fail(instance, address.eq(0) & size.ne(0), Status.NULL_POINTER, f"{title} is null")
        alignment = real_type(dtype_named(port.dtype or "")).itemsize
        if alignment > 1:
            text = f"{title} must be aligned to {alignment} bytes"
            self.fail(instance, (address & alignment - 1).ne(0), Status.MISALIGNED, text)
        if shape is not None:
            self.fail(instance, shape.eq(0), Status.NULL_POINTER, f"the shape of {title} is null")
        if shape is not None and not argument.is_output:
            needed = address.function.constant(argument.itemsize)
            for axis, slot in enumerate(port.size_slots):
                extent = Pointer.at(shape, INT64)[axis]
                least, most = port.minimum[axis], port.shape[axis]
                range_text = str(most) if least == most else f"from {least} to {most}"
                text = f" on axis {axis}, but must have {range_text}"
                wrong = (extent < least) | (extent > most)
                self.fail(instance, wrong, Status.WRONG_SIZE, f"{title} has size ", extent, text)
                needed *= extent
                if slot is not None:
                    instance.context[slot] = extent
        has = unsigned(size)
        wrong = has < needed.astype(UINT64) if argument.is_output else has.ne(needed.astype(UINT64))
        parts = f"{title} needs ", needed, " bytes, but has ", has
        self.fail(instance, wrong, Status.WRONG_SIZE, *parts)

    def _check_apart(self, instance: Instance, passed: list[_Passed]) -> None:
        """Kernels write results while inputs are still being read."""
        if not passed:
            return
        function = instance.memory.function
        spans = stack_array(function, self.target.word, 2 * len(passed))
        ordered = sorted(passed, key=lambda each: not each.is_written)
        for number, each in enumerate(ordered):
            used = function.word(each.argument.bytes) if each.argument.is_output else each.size
            spans[2 * number], spans[2 * number + 1] = each.address, each.address + used
        with (
            function.loop(0, function.word(sum(each.is_written for each in passed))) as first,
            function.loop(first + 1, len(passed)) as second,
        ):
            a, b, c, d = (unsigned(spans[2 * n + end]) for n in (first, second) for end in (0, 1))
            shared = where(a > c, a, c) < at_most(b, d)
            self.fail(instance, shared, Status.OVERLAP, STATUS_TEXT[Status.OVERLAP])

    def _run(self, instance: Instance, call: Call) -> None:
        function, problems = instance.memory.function, call.entry.problems
        number = function.call(
            call.entry.symbol, instance.context.address(), returns=self.target.word
        )
        with function.when(number.ne(0)):
            instance.header[Header.MESSAGE] = number.astype(INT64) + (len(self._texts) - 1)
            blames_input = function.constant(False, BOOL)
            for position, (origin, (first, *rest), is_input) in enumerate(problems, 1):
                self._texts.append([first if is_input else f"{origin}: {first}", *rest])
                blames_input = blames_input | number.eq(position) if is_input else blames_input
            function.finish(where(blames_input, function.word(Status.WRONG_SIZE), Status.FAILED))

    def _status_text(self) -> None:
        function = self.exported("status_text", 1)
        texts = messages.packed([text] for text in (*STATUS_TEXT.values(), "an unknown status"))
        number = at_most(function.parameters[0].astype(UINT32), len(Status))
        found = messages.find(self.data.pointer(function, "statuses", texts), function.word(number))
        function.finish(found)

    def _last_error(self) -> None:
        function = self.exported("last_error", 3)
        address, to, size = function.parameters
        first = len(self._texts)
        self._texts += [[STATUS_TEXT[each]] for each in (Status.NULL_POINTER, Status.NOT_READY)]
        texts = self.data.pointer(function, "messages", messages.packed(self._texts))
        with function.when(to.eq(0) | size.eq(0)):
            function.finish(messages.find(texts, function.word(first)))
        instance, mark = self._instance(function)
        number = Variable(function.constant(first))
        with function.when(address.ne(0)):
            is_ready = instance.header[Header.MARK].eq(mark)
            number.set(where(is_ready, instance.header[Header.MESSAGE], first + 1))
        text = messages.find(texts, function.word(number.get()))
        messages.write(function, text, instance.context + Slot.DETAIL, to, size)
        function.finish(to)


class _Passed(NamedTuple):
    argument: Argument
    address: Value
    size: Value
    shape: Value | None

    @property
    def is_written(self) -> bool:
        return self.argument.is_output or self.argument.is_changed


def refuse(when: Value, status: Status) -> None:
    with when.function.when(when):
        when.function.finish(status)


def unsigned(word: Value) -> Value:
    return word.astype(UINT64 if word.dtype == INT64 else UINT32).astype(UINT64)
