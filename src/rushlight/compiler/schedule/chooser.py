"""Chooses an algorithm for each contraction: the quickest that the budget for weights allows.

Every node starts with its smallest candidate. The bytes that are left go first to the candidates
that save the most cycles for each.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.method import Method, Tensor
from rushlight.compiler.graph.passes.exactness import exact_sums
from rushlight.compiler.schedule.algorithm import Algorithm, Candidate
from rushlight.compiler.target import Target


def choose_algorithms(
    methods: Sequence[Method], algorithms: Sequence[Algorithm], target: Target
) -> None:
    nodes = {
        tensor: (method, tensor.definition)
        for method in methods
        for tensor in method.tensors
        if isinstance(tensor.definition, Contraction)
    }
    offers = {
        tensor: [each for a in algorithms for each in a.candidates(tensor, node, target)]
        for tensor, (_, node) in nodes.items()
    }
    exact_sums_of = cache(exact_sums)

    def is_allowed(tensor: Tensor, candidate: Candidate) -> bool:
        method, node = nodes[tensor]
        return candidate.is_exact or node.reduction not in exact_sums_of(method)

    for tensor, candidate in _choose(offers, target.machine.weight_growth, is_allowed).items():
        tensor.definition = candidate.pack()
    for method in methods:
        method.tidy()


def _choose(
    offers: Mapping[Tensor, Sequence[Candidate]],
    growth: float,
    is_allowed: Callable[[Tensor, Candidate], bool],
) -> dict[Tensor, Candidate]:
    chosen = {
        tensor: min((each for each in candidates if each.is_exact), key=_size_then_time)
        for tensor, candidates in offers.items()
    }
    spare = (growth - 1) * max(sum(each.weight_bytes for each in chosen.values()), 1)
    upgrades = [(tensor, each) for tensor, candidates in offers.items() for each in candidates]
    upgrades.sort(key=lambda pair: _saving_for_each_byte(chosen[pair[0]], pair[1]), reverse=True)
    for tensor, candidate in upgrades:
        extra = candidate.weight_bytes - chosen[tensor].weight_bytes
        is_quicker = candidate.cycles < chosen[tensor].cycles
        if is_quicker and extra <= spare and is_allowed(tensor, candidate):
            chosen[tensor], spare = candidate, spare - extra
    return chosen


def _size_then_time(candidate: Candidate) -> tuple[float, float]:
    return candidate.weight_bytes, candidate.cycles


def _saving_for_each_byte(smallest: Candidate, other: Candidate) -> float:
    return (smallest.cycles - other.cycles) / max(other.weight_bytes - smallest.weight_bytes, 1)
