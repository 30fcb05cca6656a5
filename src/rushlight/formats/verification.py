"""Checks that a method's indices, offsets and sizes agree, so that later stages can trust them."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from rushlight.errors import FormatError
from rushlight.formats import schema
from rushlight.formats.metadata import Extent, InputInfo, MethodInfo, Range
from rushlight.formats.span import Span

if TYPE_CHECKING:
    from rushlight.formats.pte import ProgramFile

_LONGEST_NAME = 1000
NUMBERS = schema.Int, schema.Bool, schema.Double


def verify_plan(file: ProgramFile, plan: schema.ExecutionPlan, info: MethodInfo | None) -> None:
    verifier = _Verifier(file, plan)
    verifier.check_plan()
    if info is not None:
        verifier.check_metadata(info)


class _Verifier:
    def __init__(self, file: ProgramFile, plan: schema.ExecutionPlan) -> None:
        self.file = file
        self.plan = plan
        self.values = [value.val for value in plan.values]
        self.subject = ""  # what is being checked, for errors

    def fail(self, fault: str) -> NoReturn:
        raise FormatError(
            f"{self.file.name} is invalid: in method {self.plan.name!r}, {self.subject} {fault}"
        )

    def check_plan(self) -> None:
        plan = self.plan
        self.subject = "the plan"
        if not plan.chains:
            self.fail("has no chain of instructions")
        if min(plan.non_const_buffer_sizes[1:], default=0) < 0:
            self.fail("has an arena of negative size")
        names = [
            plan.name,
            *(d.id for d in plan.delegates),
            *(o.name + o.overload for o in plan.operators),
        ]
        if (length := max(map(len, names))) > _LONGEST_NAME:  # each use copies it
            self.fail(f"has a name of {length:,} characters, and the most is {_LONGEST_NAME:,}")
        for device in plan.non_const_buffer_device or []:
            self.check_index(device.buffer_idx, len(plan.non_const_buffer_sizes), "arena")
        for index, value in enumerate(self.values):
            self.subject = f"value {index}"
            self.check_value(value)
        self.subject = "an input or output"
        self.check_references(plan.inputs + plan.outputs)
        for chain in plan.chains:
            self.check_references(chain.inputs + chain.outputs)
        for index, delegate in enumerate(plan.delegates):
            self.subject = f"delegate {index}"
            self.check_stored(self.file.delegate_span, delegate)
        for chain in plan.chains:
            for index, instruction in enumerate(chain.instructions):
                self.subject = f"instruction {index}"
                self.check_instruction(instruction.instr_args, len(chain.instructions))

    def check_index(self, index: int, count: int, what: str) -> None:
        if not 0 <= index < count:
            self.fail(f"refers to {what} {index}, of {count}")

    def check_references(self, indices: Iterable[int], *allowed: type) -> None:
        for index in indices:
            self.check_index(index, len(self.values), "value")
            if allowed and not isinstance(self.values[index], allowed):
                found = type(self.values[index]).__name__
                self.fail(f"needs value {index} to be {allowed[0].__name__}, not {found}")

    def check_stored(self, find_span: Callable[[Any], Span | None], item: Any) -> None:
        try:
            find_span(item)
        except FormatError as error:
            raise FormatError(f"{error} (method {self.plan.name!r}, {self.subject})") from None

    def check_value(self, value: schema.KernelTypes) -> None:
        match value:
            case schema.Tensor():
                self.check_tensor(value)
            case schema.IntList(items):
                self.check_references(items, schema.Int, schema.Bool)
            case schema.TensorList(items):
                self.check_references(items, schema.Tensor)
            case schema.OptionalTensorList(items):
                self.check_references((i for i in items if i != -1), schema.Tensor, schema.Null)

    def check_tensor(self, tensor: schema.Tensor) -> None:
        layout = tensor.tensor_layout
        if fault := layout.fault():
            self.fail(fault)
        if tensor.storage_offset:
            self.fail(f"has the storage offset {tensor.storage_offset}, which must be 0")
        if tensor.shape_dynamism == schema.TensorShapeDynamism.DYNAMIC_UNBOUND:
            self.fail("has a dynamic shape with no upper bound")
        if tensor.external_key == "":
            self.fail("is external but has no name")
        if (place := tensor.allocation_info) is not None:
            arenas = self.plan.non_const_buffer_sizes
            if not 1 <= place.memory_id < len(arenas):
                self.fail(f"is planned in arena {place.memory_id}, which does not exist")
            end, size = place.memory_offset + layout.nbytes, arenas[place.memory_id]
            if end > size:
                self.fail(f"ends at byte {end:,} of arena {place.memory_id}, which has {size:,}")
        self.check_stored(self.file.tensor_span, tensor)

    def check_instruction(self, call: schema.InstructionArguments, chain_length: int) -> None:
        match call:
            case schema.KernelCall(operator, args):
                self.check_index(operator, len(self.plan.operators), "operator")
                self.check_references(args)
            case schema.DelegateCall(delegate, args):
                self.check_index(delegate, len(self.plan.delegates), "delegate")
                self.check_references(args)
            case schema.MoveCall(source, target):
                self.check_references([source, target])
                is_tensor = isinstance(self.values[source], schema.Tensor)
                self.check_references(
                    [source, target], *((schema.Tensor,) if is_tensor else NUMBERS)
                )
            case schema.JumpFalseCall(condition, destination):
                self.check_references([condition], schema.Bool, schema.Tensor)
                if destination != chain_length:  # which means to finish
                    self.check_index(destination, chain_length, "instruction")
            case schema.FreeCall(value):
                self.check_references([value], schema.Tensor)

    def check_metadata(self, info: MethodInfo) -> None:
        self.subject = "the metadata"
        inputs, instructions = self.plan.inputs, self.plan.chains[0].instructions
        if len(info.inputs) != len(inputs):
            self.fail(f"describes {len(info.inputs)} inputs, of {len(inputs)}")
        if info.modules and len(info.modules) != len(instructions):
            self.fail(f"describes {len(info.modules)} instructions, of {len(instructions)}")
        for symbol, limits in info.symbols.items():
            if limits.minimum > limits.maximum:
                self.fail(f"gives {symbol!r} the range {limits.minimum} to {limits.maximum}")
        if min(info.delegate_results or [0]) < 0:
            self.fail("gives a delegate a negative count of results")
        for described, index in zip(info.inputs, inputs, strict=True):
            self.subject = f"the metadata of input {described.name!r}"
            self.check_input(described, self.values[index], info.symbols)

    def check_input(
        self, described: InputInfo, value: schema.KernelTypes, symbols: dict[str, Range]
    ) -> None:
        if not isinstance(value, schema.Tensor):
            if described.shape is not None:
                self.fail("gives a shape to a value that is not a tensor")
            if described.value is not None:
                self.check_extent(described.value, symbols, -(2**63), 2**63 - 1)
            return
        if described.shape is None or len(described.shape) != len(value.sizes):
            self.fail(f"does not have the {len(value.sizes)} axes of its tensor")
        for extent, bound in zip(described.shape, value.sizes, strict=True):
            if isinstance(extent, Extent):
                self.check_extent(extent, symbols, 0, bound)
            elif extent != bound:
                self.fail(f"has the size {extent} where its tensor has {bound}")

    def check_extent(
        self, extent: Extent, symbols: dict[str, Range], least: int, greatest: int
    ) -> None:
        if extent.symbol not in symbols:
            self.fail(f"uses the unknown symbol {extent.symbol!r}")
        if not 0 < extent.scale < 2**31 or abs(extent.offset) >= 2**31:
            self.fail(f"scales {extent.symbol!r} by {extent.scale} and adds {extent.offset}")
        limits = symbols[extent.symbol]
        low, high = (extent.scale * n + extent.offset for n in (limits.minimum, limits.maximum))
        if low < least or high > greatest:
            self.fail(f"allows sizes {low} to {high} where its tensor allows {least} to {greatest}")
