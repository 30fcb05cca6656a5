"""Runs a plan's instructions on symbolic tensors."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from rushlight.compiler.artifact import Callback, Port, Problem, Signature, Slot, Source
from rushlight.compiler.dtypes import INT64
from rushlight.compiler.ir.expression import Expr, Load
from rushlight.compiler.ir.graph import Call, Method, Return, Step, Tensor, needed_by
from rushlight.compiler.ir.index import Index, upper
from rushlight.compiler.ir.term import find
from rushlight.compiler.lifting.boundary import Boundary
from rushlight.compiler.lifting.frame import Frame, element_type
from rushlight.compiler.lifting.sizes import LARGEST, Knowledge, Learned, Sizes
from rushlight.compiler.operators import OPERATORS
from rushlight.compiler.operators.conditions import (
    Refusal,
    require,
    require_at_most,
    require_same_shape,
    site,
)
from rushlight.compiler.operators.registry import Declared
from rushlight.compiler.operators.views import converted
from rushlight.errors import UnsupportedError
from rushlight.formats import schema
from rushlight.formats.metadata import MethodInfo
from rushlight.formats.pte import ProgramFile

_BUILT_IN_NAMESPACES = ("aten::", "dim_order_ops::", "executorch_prim::")
_WITHOUT_RETURN_SLOT = ("executorch_prim::et_view.default",)


def lift(file: ProgramFile) -> list[Method]:
    file.verify()
    _refuse_missing_operators(file)
    stored: dict[Source, Tensor] = {}
    return [_lift_method(file, plan, stored) for plan in file.program.execution_plan]


def _lift_method(
    file: ProgramFile, plan: schema.ExecutionPlan, stored: dict[Source, Tensor]
) -> Method:
    knowledge = Knowledge()
    while True:  # each attempt that fails fixes or narrows a symbol
        with suppress(Learned):
            return _Lifter(file, plan, knowledge, stored).lift()


def _operator_name(plan: schema.ExecutionPlan, call: schema.KernelCall) -> str:
    operator = plan.operators[call.op_index]
    return f"{operator.name}.{operator.overload}" if operator.overload else operator.name


def _place_in_model(info: MethodInfo, position: int) -> str:
    if not info.modules:
        return f"instruction {position}"
    return info.modules[position] or "the top-level module"


def _refuse_missing_operators(file: ProgramFile) -> None:
    missing: dict[str, dict[str, None]] = {}
    for plan in file.program.execution_plan:
        info = file.metadata.methods.get(plan.name, MethodInfo())
        for position, instruction in enumerate(plan.chains[0].instructions):
            if isinstance(call := instruction.instr_args, schema.KernelCall):
                name = _operator_name(plan, call)
                if name.startswith(_BUILT_IN_NAMESPACES) and name not in OPERATORS:
                    missing.setdefault(name, {})[_place_in_model(info, position)] = None
    if missing:
        uses = (
            f"{name} (in {', '.join(list(places)[:3])}{', ...' * (len(places) > 3)})"
            for name, places in missing.items()
        )
        raise UnsupportedError(f"{file.name} needs unsupported operators: {'; '.join(uses)}")


_signature = cache(inspect.signature)


class _Lifter:
    def __init__(
        self,
        file: ProgramFile,
        plan: schema.ExecutionPlan,
        knowledge: Knowledge,
        stored: dict[Source, Tensor],
    ) -> None:
        self.origin = "the inputs"
        self._file, self._plan = file, plan
        self._info = file.metadata.methods.get(plan.name, MethodInfo())
        self._method = Method(plan.name, [], Slot.FIRST_FREE)
        self._sizes = Sizes(self._method, knowledge)
        self._frame = Frame(file, plan, self._method, stored)
        self._boundary = Boundary(self._method, self._sizes, self._info.symbols)
        self._instructions = [each.instr_args for each in plan.chains[0].instructions]
        self._listed: set[Step] = set()
        self._mutated: set[int] = set()
        self.guard, self.unify = self._sizes.guard, self._sizes.unify

    def lift(self) -> Method:
        token = site.set(self)
        try:
            require(len(self._plan.chains) == 1, "a method must have one chain of instructions")
            inputs = tuple(self._input(*each) for each in enumerate(self._plan.inputs))
            for position, instruction in enumerate(self._instructions):
                self._run(position, instruction)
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

    def size(self, value: Expr, least: int, greatest: int) -> Index:
        self._add(*(load.tensor for load in find(Load, value)))
        what = Problem(self.origin, ("a value is ", ""))
        return self._sizes.define(self._sizes.assigned(value), least, greatest, what)

    def _input(self, position: int, number: int) -> Port:
        described = self._info.inputs[position] if self._info.inputs else None
        name = described.name if described else f"input_{position}"
        declared = self._frame.declared[number]
        if not isinstance(declared, schema.Tensor):
            return Port(name, None, value=self._frame.read(number))
        subject = Problem("", (f"input {name!r}",), blames_input=True)
        extents = described.shape if described else None
        tensor, port = self._boundary.arriving(name, declared, subject, extents)
        self._frame.write(number, tensor)
        return port

    def _finish(self, inputs: tuple[Port, ...]) -> None:
        plan, sent = self._plan, list[Tensor]()

        def port(name: str, number: int) -> Port:
            value = self._frame.read(number)
            if isinstance(value, list):
                require(not any(isinstance(each, Tensor | Expr) for each in value), "it is a list")
                return Port(name, None, value=value)
            return self._boundary.leaving(name, value, sent, to_caller=True)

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
        place = _place_in_model(self._info, position)
        match instruction:
            case schema.KernelCall(_, args):
                name = _operator_name(self._plan, instruction)
                self.origin = f"{name} in {place}"
                self._kernel(name, args)
            case schema.DelegateCall(number, args):
                delegate = self._plan.delegates[number]
                self.origin = f"the delegate {delegate.id!r} in {place}"
                self._delegate(delegate, args, position)
            case schema.MoveCall(source, target):
                self.origin = place
                self._frame.write(target, self._frame.read(source))
            case schema.JumpFalseCall():
                self.origin = place
                raise Refusal("branches and loops are not supported")

    def _split(self, name: str, args: list[int]) -> tuple[list[int], list[int]]:
        """The values that a call reads, and those that it writes."""
        require(len(args) >= 2, "it has too few arguments")
        *others, last = args
        returned = self._frame.declared[last]
        if isinstance(returned, schema.TensorList):
            outs = returned.items
            listed = isinstance(self._frame.declared[others[-1]], schema.TensorList)
            return others[: len(others) - (1 if listed else len(outs))], outs
        in_place = name.split(".")[0].endswith("_")
        if in_place or name in _WITHOUT_RETURN_SLOT or not isinstance(returned, schema.Tensor):
            self._mutated.update(args[:1] if in_place else ())
            return others, args[:1] if in_place else [last]
        return others[:-1], others[-1:]

    def _kernel(self, name: str, args: list[int]) -> None:
        read, written = self._split(name, args)
        if name not in OPERATORS:
            return self._call_out(Callback(name, self.origin, (), ()), read, written)
        results = self._evaluate(OPERATORS[name], [self._frame.read(n) for n in read], written)
        require(len(results) == len(written), f"it has {len(results)} results, not {len(written)}")
        for number, result in zip(written, results, strict=True):
            if result is not None:
                self._frame.write(number, self._conformed(result, self._frame.declared[number]))
        return None

    def _evaluate(
        self, function: Callable[..., Any], arguments: list[Any], written: list[int]
    ) -> list[Any]:
        keywords = {}
        if "out" in _signature(function).parameters:
            first = self._frame.declared[written[0]]
            require(isinstance(first, schema.Tensor), "its result must be a tensor")
            assert isinstance(first, schema.Tensor)
            keywords["out"] = Declared(element_type(first), tuple(first.sizes))
        try:
            _signature(function).bind(*arguments, **keywords)
        except TypeError:
            raise Refusal(f"it cannot take {len(arguments)} arguments") from None
        result = function(*arguments, **keywords)
        return result if isinstance(result, list) else [result]

    def _conformed(self, result: Any, declared: schema.KernelTypes) -> Any:
        """The result as the file declares it."""
        is_tensor = isinstance(result, Tensor)
        require(is_tensor == isinstance(declared, schema.Tensor), "its result is of another kind")
        if not isinstance(declared, schema.Tensor):
            if isinstance(result, Expr) and result.dtype == INT64:
                return self.size(result, -LARGEST - 1, LARGEST)
            return result
        if declared.shape_dynamism == schema.TensorShapeDynamism.STATIC:
            require_same_shape(result.shape, declared.sizes, "the result and its declaration")
        require(result.rank == len(declared.sizes), "its result is declared with another rank")
        for size, bound in zip(result.shape, declared.sizes, strict=True):
            if upper(size) > bound:
                self._sizes.limit(size, bound)
                require_at_most(size, bound, "a size of {} is over the program's bound of {}")
        result = converted(result, element_type(declared))
        self._add(result)
        return result

    def _delegate(self, delegate: schema.BackendDelegate, args: list[int], position: int) -> None:
        # Nothing marks where the inputs end, but the results come last and are still blank.
        count = max(len(args) - 1, 0)
        while count and self._frame.is_blank(
            args[count - 1], self._is_read(args[count - 1], position)
        ):
            count -= 1
        specs = tuple((spec.key, bytes(spec.value)) for spec in delegate.compile_specs)
        span = self._file.delegate_span(delegate)
        callback = Callback(delegate.id, self.origin, (), (), (span.offset, span.size), specs)
        self._call_out(callback, args[:count], args[count:])

    def _is_read(self, number: int, position: int) -> bool:
        """Whether anything after an instruction may read a value, or a view of it."""
        return self._last_reads.get(self._frame.address(number), -1) > position

    @cached_property
    def _last_reads(self) -> dict[object, int]:
        uses = [getattr(each, "args", []) for each in self._instructions] + [self._plan.outputs]
        return {
            self._frame.address(item): position
            for position, numbers in enumerate(uses)
            for number in numbers
            for item in self._frame.members(number)
        }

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
