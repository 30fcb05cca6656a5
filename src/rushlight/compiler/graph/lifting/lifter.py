"""Runs a plan's instructions on symbolic tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from rushlight.compiler.artifact import Callback, Port, Problem, Signature, Slot, Source
from rushlight.compiler.dtypes import BOOL, FLOAT64
from rushlight.compiler.graph.expression import (
    LEAST,
    Apply,
    Expr,
    Load,
    as_expr,
    as_index,
    constant,
)
from rushlight.compiler.graph.index import Index, Symbol, Symbolic
from rushlight.compiler.graph.lifting.admission import admit
from rushlight.compiler.graph.lifting.boundary import Boundary
from rushlight.compiler.graph.lifting.delegates import DelegateArguments
from rushlight.compiler.graph.lifting.frame import Frame, element_type
from rushlight.compiler.graph.lifting.instructions import (
    EMPTY,
    STORE_ROW,
    Instructions,
    refuse_missing_operators,
)
from rushlight.compiler.graph.lifting.overflow import keep_exact
from rushlight.compiler.graph.lifting.results import Results
from rushlight.compiler.graph.lifting.sizes import LARGEST, Knowledge, Learned, Sizes
from rushlight.compiler.graph.lifting.variables import (
    AnyRankVariable,
    IntegerVariable,
    ScalarVariable,
    Variable,
)
from rushlight.compiler.graph.lifting.xnnpack.delegate import open_delegate
from rushlight.compiler.graph.method import (
    Assign,
    Call,
    Jump,
    Label,
    Method,
    Return,
    Shape,
    Step,
    Tensor,
    needed_by,
)
from rushlight.compiler.graph.operators import OPERATORS
from rushlight.compiler.graph.operators.conditions import Refusal, require, require_same_shape, site
from rushlight.compiler.graph.operators.reductions import truth
from rushlight.compiler.graph.operators.registry import Declared
from rushlight.compiler.graph.operators.scalars import item
from rushlight.compiler.graph.operators.signatures import (
    check_arguments,
    check_lengths,
    parameters_of,
)
from rushlight.compiler.graph.term import find, replace
from rushlight.errors import UnsupportedError
from rushlight.formats import schema, xnnpack
from rushlight.formats.pte import ProgramFile
from rushlight.limits import Limits

_SCALAR_TYPES = {schema.Bool: BOOL, schema.Double: FLOAT64}
# How often the longest program allowed may be lifted again, as its sizes become known.
_ATTEMPTS = 100


def lift(file: ProgramFile, limits: Limits) -> list[Method]:
    file.verify()
    lengths = admit(file, limits)
    refuse_missing_operators(file)
    stored: dict[Source, Tensor] = {}

    def lift_method(plan: schema.ExecutionPlan) -> Method:
        knowledge, attempts = Knowledge(), count(1)
        while True:  # each attempt that fails fixes or narrows a symbol
            steps = lengths[plan.name] * next(attempts) // _ATTEMPTS
            limits.check("instructions", steps, f"{file.name} has too many sizes to work out")
            with suppress(Learned):
                return _Lifter(file, plan, knowledge, stored, limits).lift()

    return [lift_method(plan) for plan in file.program.execution_plan]


def _row_and_position(row: Tensor, position: Index) -> None:
    """The signature of `STORE_ROW`, after the tensor that it fills."""


def _fixed_port(name: str, value: Any) -> Port:
    items = value if isinstance(value, list) else [value]
    require(not any(isinstance(each, Tensor | Expr | Symbolic) for each in items), "it is a list")
    return Port(name, None, value=value)


class _Lifter:
    def __init__(
        self,
        file: ProgramFile,
        plan: schema.ExecutionPlan,
        knowledge: Knowledge,
        stored: dict[Source, Tensor],
        limits: Limits,
    ) -> None:
        self.origin, self.result_count = "the inputs", 0
        self._file, self._plan, self._limits = file, plan, limits
        self._code, self._knowledge = Instructions(file, plan), knowledge
        self._info = self._code.info
        self._method = Method(plan.name, [], Slot.FIRST_FREE)
        self._sizes = Sizes(self._method, knowledge)
        self._frame = Frame(file, plan, self._method, self._sizes, stored)
        self._boundary = Boundary(self._method, self._sizes, self._info.symbols)
        self._delegate_arguments = DelegateArguments(self._code, self._frame)
        self._results = Results(self._sizes, self._add, bool(self._info.modules))
        self._labels = {destination: Label() for destination in self._code.jumps.values()}
        self._loop_starts = {to for position, to in self._code.jumps.items() if to <= position}
        self._listed: set[Step] = set()
        self._mutated: set[int] = set()
        self._given: dict[int, Tensor] = {}
        self._reserved_at: dict[int, int] = {}
        self.unify = self._sizes.unify

    def lift(self) -> Method:
        token = site.set(self)
        try:
            require(len(self._plan.chains) == 1, "a method must have one chain of instructions")
            inputs = tuple(self._input(*each) for each in enumerate(self._plan.inputs))
            for number in sorted(self._code.reassigned):
                self._make_variable(number)
            for position, instruction in enumerate(self._code.calls):
                self._arrive(position)
                self._run(position, instruction)
            self._arrive(len(self._code.calls))
            self.origin = "the results"
            self._finish(inputs)
        except Refusal as refusal:
            where = f"{self._file.name}, method {self._plan.name!r}, {self.origin}"
            raise UnsupportedError(f"{where}: {refusal}") from None
        finally:
            site.reset(token)
        self._method.tidy()
        return self._method

    def _add(self, *steps: Step) -> None:
        for step in needed_by(steps, self._listed):
            self._method.steps.append(step)
            if isinstance(step, Tensor):
                step.origin = self.origin

    def guard(self, condition: Expr, problem: Problem, details: Shape = ()) -> None:
        keep_exact(self._sizes, condition)
        self._sizes.guard(condition, problem, details)

    def size(self, value: Expr, least: int, greatest: int) -> Index:
        self._add(*(load.tensor for load in find(Load, value)))
        return self._sizes.of_value(value, least, greatest)

    def seed(self) -> Expr:
        counter = Symbol(int(Slot.SEED), -LARGEST - 1, LARGEST)
        self._add(Assign(as_expr(counter + 1), counter))
        return as_expr(self._sizes.assigned(counter))

    def _make_variable(self, number: int) -> None:
        frame, declared = self._frame, self._frame.declared[number]
        starts_set = frame.has_initial_value(number) or frame.is_written(number)
        initial = frame.read(number) if starts_set else None
        varying = self._knowledge.varying.setdefault(number, set())
        if isinstance(declared, schema.Tensor):
            bounds, dtype = tuple(declared.sizes), element_type(declared)
            kind = AnyRankVariable if number in self._code.results_of_any_rank else Variable
            frame.variables[number] = kind(bounds, dtype, varying, self._sizes, self._add)
        elif isinstance(declared, schema.Int):
            frame.variables[number] = IntegerVariable(self._sizes, self._add)
        else:
            require(type(declared) in _SCALAR_TYPES, "only tensors and numbers can be reassigned")
            dtype = _SCALAR_TYPES[type(declared)]
            cell = Variable((), dtype, varying, self._sizes, self._add)
            frame.variables[number] = ScalarVariable(cell, dtype)
        if starts_set:
            frame.write(number, initial)

    def _arrive(self, position: int) -> None:
        if position in self._labels:
            self._add(self._labels[position])
        if position in self._labels or position - 1 in self._code.jumps:
            self._sizes.start_block(self._code.controlled[position])
            self._frame.paths.arrive(position, position in self._loop_starts)

    def _jump(self, condition: Any, destination: int) -> None:
        if isinstance(condition, Tensor):
            condition = item(truth(LEAST, condition))
        self._frame.paths.jump(destination, always=condition is False)
        self._add(Jump(as_expr(condition, BOOL), self._labels[destination]))

    def _input(self, position: int, number: int) -> Port:
        described = self._info.inputs[position] if self._info.inputs else None
        name = described.name if described else f"input_{position}"
        declared = self._frame.declared[number]
        subject = Problem("", (f"input {name!r}",), blames_input=True)
        if isinstance(declared, schema.Int) and described and described.value:
            size, port = self._boundary.arriving_number(name, subject, described.value)
            self._frame.write(number, size)
            return port
        if not isinstance(declared, schema.Tensor):
            return _fixed_port(name, self._frame.read(number))
        extents = described.shape if described else None
        tensor, port = self._boundary.arriving(name, declared, subject, extents)
        self._frame.write(number, self._given.setdefault(number, tensor))
        return port

    def _finish(self, inputs: tuple[Port, ...]) -> None:
        plan, sent = self._plan, list[Tensor]()

        def port(name: str, number: int) -> Port:
            value = self._frame.read(number)
            if isinstance(value, list):
                return _fixed_port(name, value)
            port = self._boundary.leaving(name, value, sent, to_caller=True)
            if isinstance(variable := self._frame.variables.get(number), AnyRankVariable):
                return port._replace(rank_slot=self._sizes.assigned(variable.rank.read()).slot)
            return port

        for number in sorted(self._mutated.intersection(plan.inputs)):
            require(number in self._given, "an input that is not a tensor cannot be changed")
            given, changed = self._given[number], self._frame.read(number)
            require_same_shape(changed.shape, given.shape, "an input before and after its change")
        outputs = tuple(port(f"output_{n}", number) for n, number in enumerate(plan.outputs))
        mutations = tuple(
            (position, port(inputs[position].name, number))
            for position, number in enumerate(plan.inputs)
            if number in self._mutated
        )
        self._add(*sent, self._frame.write_back(), Return(tuple(sent)))
        trees = plan.container_meta_type
        self._method.signature = Signature(
            inputs, outputs, mutations, trees.encoded_inp_str, trees.encoded_out_str
        )

    def _run(self, position: int, instruction: schema.InstructionArguments) -> None:
        place = self._code.place(position)
        match instruction:
            case schema.KernelCall(_, [_, _, index, _, _]) if position in self._code.assertions:
                self.origin = f"a check in {place}"
                self._assert(self._frame.read(index), position)
            case schema.KernelCall():
                name = self._code.name(instruction)
                self.origin = f"{name} in {place}"
                self._mutated.update(self._code.changed(instruction))
                self._kernel(name, *self._code.split(instruction))
            case schema.DelegateCall(number):
                self.origin = f"the delegate {self._plan.delegates[number].id!r} in {place}"
                self._delegate(instruction, position)
            case schema.MoveCall(source, target):
                self.origin = place
                self._frame.write(target, self._frame.read(source))
            case schema.JumpFalseCall(condition, destination):
                self.origin = place
                self._jump(self._frame.read(condition), destination)

    def _assert(self, index: Any, position: int) -> None:
        """A check is stored as an index, which is 0 if its condition holds."""
        require(isinstance(index, int | Symbolic | Expr), "its condition must be a number")
        self.guard(as_expr(index).eq(0), Problem(self.origin, (self._code.assertions[position],)))
        if not self._code.controlled[position] and not isinstance(index, Expr):
            value = self._sizes.value_of(index)
            for part in find(Apply, value):
                if part.dtype == BOOL and as_index(replace(value, part, constant(0, BOOL))):
                    self._sizes.assume(part)

    def _kernel(self, name: str, read: list[int], written: list[int]) -> None:
        if name == STORE_ROW:
            return self._store_row(written, [self._frame.read(n) for n in read])
        if name not in OPERATORS:
            return self._call_out(Callback(name, self.origin, (), ()), read, written)
        if name == "aten::copy_" and read[1:] and read[0] in self._frame.variables:
            read = [read[1], *read[1:]]  # a loop's carry has no contents yet, and may change shape
        results = self._evaluate(OPERATORS[name], [self._frame.read(n) for n in read], written)
        require(len(results) == len(written), f"it has {len(results)} results, not {len(written)}")
        for number, result in zip(written, results, strict=True):
            if result is None:
                continue
            result = self._results.conformed(result, self._frame.declared[number])
            if name == EMPTY and isinstance(stack := self._frame.variables.get(number), Variable):
                stack.reserve(result.shape)
                self._reserved_at[number] = self._frame.paths.here
                self._frame.note_written(number, stack)
            else:
                self._frame.write(number, result)
        return None

    def _store_row(self, written: list[int], arguments: list[Any]) -> None:
        variable = self._frame.variables.get(written[0]) if written else None
        if not isinstance(variable, Variable):
            raise Refusal("it takes a tensor that a loop fills, a row and its position")
        if written[0] in self._reserved_at:
            self._frame.paths.require_passed(self._reserved_at[written[0]])
        check_arguments(_row_and_position, arguments, {})
        keep_exact(self._sizes, *arguments)
        variable.write_row(*arguments)
        self._frame.note_written(written[0], variable)

    def _evaluate(
        self, function: Callable[..., Any], arguments: list[Any], written: list[int]
    ) -> list[Any]:
        require(len(written) > 0, "it has no result")
        keywords, self.result_count = {}, len(written)
        if "out" in parameters_of(function)[0].parameters:
            first = self._frame.declared[written[0]]
            require(isinstance(first, schema.Tensor), "its result must be a tensor")
            assert isinstance(first, schema.Tensor)
            keywords["out"] = Declared(element_type(first), tuple(first.sizes))
        check_arguments(function, arguments, keywords)
        check_lengths(arguments, max(2 * self._limits.rank, len(written)))
        if any(isinstance(self._frame.declared[number], schema.Tensor) for number in written):
            for argument in arguments:
                self._sizes.note_used(argument)
                keep_exact(self._sizes, *(argument if isinstance(argument, list) else [argument]))
        result = function(*arguments, **keywords)
        results = result if isinstance(result, list) else [result]
        self._sizes.note_used(
            [n for each in results if isinstance(each, Tensor) for n in each.shape]
        )
        return results

    def _delegate(self, call: schema.DelegateCall, position: int) -> None:
        delegate, args = self._plan.delegates[call.delegate_index], call.args
        if delegate.id == xnnpack.BACKEND_ID:
            for number, result in open_delegate(self._file, delegate, args, self._frame).items():
                self._frame.write(
                    number, self._results.conformed(result, self._frame.declared[number])
                )
            return
        count = self._delegate_arguments.input_count(call, position)
        specs = tuple((spec.key, bytes(spec.value)) for spec in delegate.compile_specs)
        span = self._file.delegate_span(delegate)
        callback = Callback(delegate.id, self.origin, (), (), (span.offset, span.size), specs)
        self._call_out(callback, args[:count], args[count:])

    def _call_out(self, callback: Callback, read: Sequence[int], written: Sequence[int]) -> None:
        sent: list[Tensor] = []
        arguments = self._boundary.leaving("argument", [self._frame.read(n) for n in read], sent)
        call = Call(tuple(sent), (), callback)
        self._add(call)
        ports = []
        for position, number in enumerate(written):
            declared = self._frame.declared[number]
            if not isinstance(declared, schema.Tensor):
                raise Refusal("its results must be tensors")
            name = f"result {position}"
            tensor, port = self._boundary.arriving(name, declared, Problem(self.origin, (name,)))
            tensor.place = None  # it lies in the arena
            self._frame.write(number, tensor)
            call.results += (tensor,)
            ports.append(port)
        call.callback = callback._replace(arguments=tuple(arguments), results=tuple(ports))
