"""What can be told from a plan's instructions without running them."""

from collections import Counter
from functools import cached_property
from itertools import accumulate

from rushlight.compiler.graph.operators import OPERATORS
from rushlight.compiler.graph.operators.registry import CHANGED_ARGUMENTS
from rushlight.errors import UnsupportedError
from rushlight.formats import schema
from rushlight.formats.metadata import MethodInfo
from rushlight.formats.pte import ProgramFile

STORE_ROW = "executorch_prim::et_copy_index.tensor"
EMPTY = "aten::empty.out"
VIEW = "executorch_prim::et_view.default"
_BUILT_IN_NAMESPACES = (
    "aten::",
    "dim_order_ops::",
    "executorch_prim::",
    "quantized_decomposed::",
    "torchao::",
    "rushlight::",
)


def _returns_first_argument(name: str) -> bool:
    return name == STORE_ROW or name.partition(".")[0].endswith("_")


class Instructions:
    def __init__(self, file: ProgramFile, plan: schema.ExecutionPlan) -> None:
        self.plan = plan
        self.info = file.metadata.methods.get(plan.name, MethodInfo())
        self.calls = [each.instr_args for each in plan.chains[0].instructions]
        self.assertions = {each.instruction: each.message for each in self.info.assertions or ()}
        self.jumps = {
            position: call.destination_instruction
            for position, call in enumerate(self.calls)
            if isinstance(call, schema.JumpFalseCall)
        }

    def name(self, call: schema.KernelCall) -> str:
        operator = self.plan.operators[call.op_index]
        return f"{operator.name}.{operator.overload}" if operator.overload else operator.name

    def place(self, position: int) -> str:
        """Where an instruction comes from in the user's model."""
        if not self.info.modules:
            return f"instruction {position}"
        return self.info.modules[position] or "the top-level module"

    def split(self, call: schema.KernelCall) -> tuple[list[int], list[int]]:
        """The values that a call reads, and those that it writes."""
        name, args, values = self.name(call), call.args, self.plan.values
        if name == STORE_ROW:
            return args[1:], args[:1]
        if len(args) < 2:
            return [], args
        *others, last = args
        returned = values[last].val
        if _returns_first_argument(name):
            return others, args[:1]
        if isinstance(returned, schema.TensorList):
            listed = isinstance(values[others[-1]].val, schema.TensorList)
            return others[: len(others) - (1 if listed else len(returned.items))], returned.items
        if name == VIEW or not isinstance(returned, schema.Tensor):
            return others, [last]
        return others[:-1], [others[-1], *self.changed(call)]

    def changed(self, call: schema.KernelCall) -> list[int]:
        """The arguments that a call changes in place."""
        name = self.name(call)
        positions = [0] if _returns_first_argument(name) else CHANGED_ARGUMENTS.get(name, ())
        return [number for position, number in enumerate(call.args) if position in positions]

    @cached_property
    def controlled(self) -> list[bool]:
        return [depth > 0 for depth in self.depths]

    @cached_property
    def depths(self) -> list[int]:
        """For each instruction, how many jumps may skip or repeat it."""
        changes = [0] * (len(self.calls) + 1)
        for position, destination in self.jumps.items():
            first, end = sorted((position + 1, destination))
            changes[first] += 1
            changes[end] -= 1
        return list(accumulate(changes))

    @cached_property
    def reassigned(self) -> set[int]:
        """The values whose contents depend on the path that the jumps take."""
        writes: Counter[int] = Counter(self.plan.inputs)
        under_control = set()
        for position, call in enumerate(self.calls if self.jumps else ()):
            if isinstance(call, schema.KernelCall):
                read, written = self.split(call)
                changed = [*read, *self.changed(call)]
                writes.update([*written, *set(written).intersection(changed)])
            elif isinstance(call, schema.MoveCall):
                writes.update(written := [call.move_to])
            else:
                continue
            if self.controlled[position]:
                under_control.update(written)
        return {number for number in under_control if writes[number] > 1}

    @cached_property
    def results_of_any_rank(self) -> set[int]:
        """The results to which a move brings a tensor of fewer axes than they declare."""

        def rank(number: int) -> int:
            return len(getattr(self.plan.values[number].val, "sizes", ()))

        moves = (call for call in self.calls if isinstance(call, schema.MoveCall))
        targets = {move.move_to for move in moves if rank(move.move_from) < rank(move.move_to)}
        return targets.intersection(self.plan.outputs)


def refuse_missing_operators(file: ProgramFile) -> None:
    missing: dict[str, dict[str, None]] = {}
    for plan in file.program.execution_plan:
        instructions = Instructions(file, plan)
        for position, call in enumerate(instructions.calls):
            if not isinstance(call, schema.KernelCall) or instructions.name(call) == STORE_ROW:
                continue
            name = instructions.name(call)
            if name.startswith(_BUILT_IN_NAMESPACES) and name not in OPERATORS:
                missing.setdefault(name, {})[instructions.place(position)] = None
    if missing:
        uses = (
            f"{name} (in {', '.join(list(places)[:3])}{', ...' * (len(places) > 3)})"
            for name, places in missing.items()
        )
        listed = "; ".join(uses)
        raise UnsupportedError(f"{file.name} needs unsupported operators: {listed}")
