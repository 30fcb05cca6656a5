"""A method as the page draws it: steps joined by their tensors, and the file's memory plan."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from rushlight.compiler.graph.lifting.instructions import VIEW, Instructions
from rushlight.formats import schema
from rushlight.formats.pte import ProgramFile
from rushlight.formats.scalar_types import byte_size, numpy_dtype
from rushlight.formats.xnnpack.payload import Payload


@dataclass
class Step:
    kind: str  # input, operator, delegate, check, store, jump or output
    name: str
    position: int
    module: str = ""
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    """The steps whose results it reads."""
    weight_bytes: int = 0
    """What it is the first to read, so that shared weights count once."""
    contents: dict[str, int] = field(default_factory=dict)
    """A delegate's own operators, where they are known."""


@dataclass
class Block:
    """Bytes of an arena, from the instruction that writes them to the last that reads them."""

    arena: int
    offset: int
    size: int
    first: int
    last: int
    text: str
    step: int | None  # None for state


class Dataflow:
    """Views and arithmetic on sizes are no steps: what they read goes on to their readers."""

    def __init__(self, file: ProgramFile, plan: schema.ExecutionPlan, inputs: list[str]) -> None:
        self.steps: list[Step] = []
        self.blocks: list[Block] = []
        self._file, self._plan, self._code = file, plan, Instructions(file, plan)
        self._values = [value.val for value in plan.values]
        self._viewed: dict[int, int] = {}
        self._origins: dict[object, list[int]] = {}
        self._live: dict[object, Block] = {}
        self._counted: set[object] = set()
        self.length = len(self._code.calls)
        for name, number in zip(inputs, plan.inputs, strict=True):
            self._add(Step("input", name, 0), [], [number])
        for position, call in enumerate(self._code.calls):
            self._follow(position, call)
        for index, number in enumerate(plan.outputs):
            self._add(Step("output", f"output_{index}", self.length), [number], [])

    def order(self) -> list[int]:
        """The steps as they run, but for two moves that keep each layer's work together.

        Work on weights alone waits until it is needed, and state is stored as soon as it is known.
        """
        on_weights: list[bool] = []
        for step in self.steps:
            only_weights = all(on_weights[n] for n in step.sources) and bool(step.reads)
            on_weights.append(step.kind == "operator" and only_weights)
        places: dict[int, int] = {}
        for number, step in reversed(list(enumerate(self.steps))):
            is_store = step.kind == "store" and step.sources and not self._code.jumps
            place = places.setdefault(number, step.sources[-1] if is_store else number)
            for source in (n for n in step.sources if on_weights[n]):
                places[source] = min(place, places.get(source, place))
        return sorted(range(len(self.steps)), key=places.__getitem__)

    def _follow(self, position: int, call: schema.InstructionArguments) -> None:
        modules = self._code.info.modules
        step = Step("operator", "move", position, modules[position] if modules else "")
        match call:
            case schema.KernelCall():
                step.name = self._code.name(call)
                read, written = self._code.split(call)
                if step.name == VIEW and read:
                    self._viewed[written[0]] = self._viewed.get(read[0], read[0])
                elif position in self._code.assertions:
                    step.kind, step.name = "check", f"check: {self._code.assertions[position]}"
                    self._add(step, read, written)
                elif self._tensors(written):
                    self._add(step, read, written)
                elif "sym_size" not in step.name:
                    sources = self._read(read, position)
                    self._origins.update(dict.fromkeys(written, sources))
            case schema.DelegateCall(_, args):
                count = len(args) - self._describe_delegate(step, call)
                self._add(step, args[:count], args[count:])
            case schema.MoveCall(source, destination):
                self._add(step, [source], [destination])
            case schema.JumpFalseCall(condition, destination):
                step.kind, step.name = "jump", f"if false, go to #{destination}"
                self._add(step, [condition], [])
                for block in self._live.values():  # A loop keeps what it reads until its end.
                    if block.first < destination <= block.last < position:
                        block.last = position

    def _describe_delegate(self, step: Step, call: schema.DelegateCall) -> int:
        """Fill in the step, and give the number of its arguments that are results."""
        delegate = self._plan.delegates[call.delegate_index]
        span = self._file.delegate_span(delegate)
        step.kind, step.name, step.weight_bytes = "delegate", delegate.id, self._count(span)
        if delegate.id == "XnnpackBackend":
            payload = Payload(self._file, span, len(call.args))
            kinds = Counter(type(node.operation).__name__ for node in payload.graph.nodes)
            step.contents = dict(kinds.most_common())
            for each in payload.graph.constant_data:
                step.weight_bytes += self._count(each.named_key, each.size) if each.named_key else 0
            return len(payload.outputs)
        recorded = self._code.info.delegate_results or []
        if call.delegate_index < len(recorded):
            return recorded[call.delegate_index]
        return max(sum(not self._is_known(number) for number in call.args), 1)

    def _add(self, step: Step, read: list[int], written: list[int]) -> None:
        step.sources = self._read(read, step.position)
        for number in self._tensors(read):
            stored = self._stored(number)
            role = " state" if self._is_state(number) else " weight" if stored else ""
            step.weight_bytes += self._count(stored, self._size(number)) if stored else 0
            step.reads.append(self._text(number) + role)
        for number in self._members(written):
            self._origins[self._address(number)] = [len(self.steps)]
        for number in self._tensors(written):
            step.writes.append(self._text(number))
            block = self._live.get(self._address(number))
            if not block or (block.step is not None and number not in read):
                self._start_block(number, step.position, step.position, len(self.steps))
        if step.name == "aten::copy_" and step.sources and self._is_state(written[0]):
            step.kind, step.name = "store", "store state"
            step.module = self.steps[step.sources[-1]].module
        self.steps.append(step)

    def _read(self, numbers: list[int], position: int) -> list[int]:
        """Keep the values alive, and give the steps that they come from."""
        for number in self._tensors(numbers):
            if block := self._live.get(self._address(number)):
                block.last = max(block.last, position)
            else:
                self._start_block(number, 0, self.length, None)
        addresses = map(self._address, self._members(numbers))
        return sorted({step for each in addresses for step in self._origins.get(each, ())})

    def _start_block(self, number: int, first: int, last: int, step: int | None) -> None:
        if isinstance(address := self._address(number), tuple):
            self._live[address] = Block(
                *address, self._size(number), first, last, self._text(number), step
            )
            self.blocks.append(self._live[address])

    def _address(self, number: int) -> tuple[int, int] | int:
        """Planned tensors at one address are views of each other."""
        number = self._viewed.get(number, number)
        value = self._values[number]
        if isinstance(value, schema.Tensor) and value.allocation_info and 0 not in value.sizes:
            return value.allocation_info.memory_id, value.allocation_info.memory_offset
        return number

    def _members(self, numbers: list[int]) -> list[int]:
        members = []
        for number in numbers:
            match self._values[number]:
                case schema.IntList(items) | schema.TensorList(items):
                    members += items
                case schema.OptionalTensorList(items):
                    members += [item for item in items if item != -1]
                case _:
                    members.append(number)
        return members

    def _tensors(self, numbers: list[int]) -> list[int]:
        return [n for n in self._members(numbers) if isinstance(self._values[n], schema.Tensor)]

    def _is_state(self, number: int) -> bool:
        block = self._live.get(self._address(number))
        return block is not None and block.step is None

    def _is_known(self, number: int) -> bool:
        return self._address(number) in self._origins or bool(self._stored(number))

    def _stored(self, number: int) -> object:
        """Where a weight lies, in this file or another. None for any other value."""
        value = self._values[self._viewed.get(number, number)]
        if not isinstance(value, schema.Tensor):
            return None
        return value.external_key or self._file.tensor_span(value)

    def _count(self, place: Any, size: int | None = None) -> int:
        is_new = place not in self._counted
        self._counted.add(place)
        return is_new * (place.size if size is None else size)

    def _size(self, number: int) -> int:
        tensor: Any = self._values[number]
        return byte_size(tensor.scalar_type, tensor.sizes)

    def _text(self, number: int) -> str:
        tensor: Any = self._values[number]
        bounded = tensor.shape_dynamism != schema.TensorShapeDynamism.STATIC
        return f"{numpy_dtype(tensor.scalar_type).name}{'≤' * bounded}{tensor.sizes}"
