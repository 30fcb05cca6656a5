"""Tells a delegate call's inputs from its results, which ExecuTorch's files do not mark."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from rushlight.compiler.graph.lifting.frame import Frame
from rushlight.compiler.graph.lifting.instructions import Instructions
from rushlight.formats import schema


class DelegateArguments:
    def __init__(self, code: Instructions, frame: Frame) -> None:
        self._code, self._frame = code, frame

    def input_count(self, call: schema.DelegateCall, position: int) -> int:
        recorded = self._code.info.delegate_results or []
        if call.delegate_index < len(recorded):
            return max(len(call.args) - recorded[call.delegate_index], 0)
        # The results come last, and are still blank.
        count = max(len(call.args) - 1, 0)
        while count and self._is_result(call.args[count - 1], position):
            count -= 1
        return count

    def _is_result(self, number: int, position: int) -> bool:
        """A view of an older tensor looks blank too, but what comes next at its address differs."""
        uses = self._uses[self._frame.address(number)]
        later = uses[bisect_right(uses, position, key=lambda use: use[0]) :][:1]
        awaited = any(reads and not self._frame.is_written(value) for _, value, reads in later)
        return self._frame.is_blank(number, awaited)

    @cached_property
    def _uses(self) -> dict[object, list[tuple[int, int, bool]]]:
        """By address: each position that touches it, through which value, and whether to read."""
        uses = defaultdict(list)
        for position, (read, written) in enumerate(self._operands()):
            for number in (*read, *written):
                for member in self._frame.members(number):
                    uses[self._frame.address(member)].append((position, member, number in read))
        return uses

    def _operands(self) -> Iterator[tuple[list[int], list[int]]]:
        for call in self._code.calls:
            match call:
                case schema.KernelCall():
                    yield self._code.split(call)
                case schema.DelegateCall(_, args):
                    yield args[:-1], args[-1:]
                case schema.MoveCall(number, _) | schema.JumpFalseCall(number, _):
                    yield [number], []
                case _:
                    yield [], []
        yield self._code.plan.outputs, []
