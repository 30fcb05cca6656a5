"""Loops that do nothing but arithmetic, or nothing but read, to find a machine's limits."""

from functools import reduce
from operator import add

from rushlight.compiler.dtypes import FLOAT32, INT64
from rushlight.compiler.emit.objects import new_module, object_code
from rushlight.compiler.language.function import Function
from rushlight.compiler.language.memory import Pointer, Variable
from rushlight.compiler.language.values import multiply_add
from rushlight.compiler.target import Target

ARITHMETIC, READING = "arithmetic", "reading"
_STREAMS = 4


def _chains(target: Target) -> int:
    return target.registers * 3 // 4


def flops_per_round(target: Target) -> int:
    return 2 * _chains(target) * target.lanes


def _finish_with(function: Function, sums: list[Variable]) -> None:
    """Use every sum, so that none is optimised away."""
    function.finish(reduce(add, (each.get() for each in sums)).fold(add).astype(INT64))


def compile_probes(target: Target) -> bytes:
    module, lanes = new_module(target), target.lanes

    function = Function(module, target, ARITHMETIC, 1, public=True)
    (rounds,) = function.parameters
    factor = (1.0 / rounds.astype(FLOAT32)).broadcast(lanes)
    sums = [Variable(factor + float(number)) for number in range(_chains(target))]
    with function.loop(0, rounds):
        for total in sums:
            total.set(multiply_add(total.get(), factor, factor))
    _finish_with(function, sums)

    # Several streams at once keep more of the memory system busy than one does.
    function = Function(module, target, READING, 3, public=True)
    address, size, rounds = function.parameters
    data, length = Pointer.at(address, FLOAT32), size / (4 * _STREAMS)
    sums = [Variable(function.constant(0, FLOAT32, lanes)) for _ in range(2 * _STREAMS)]
    with function.loop(0, rounds), function.loop(0, length / (2 * lanes)) as step:
        for number, total in enumerate(sums):
            position = length * (number // 2) + (step * 2 + number % 2) * lanes
            total.set(total.get() + (data + position).load(lanes))
    _finish_with(function, sums)
    return object_code(module, target)
