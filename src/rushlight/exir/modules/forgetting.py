"""Attributes that a call changes and that cannot be state, so the file forgets them.

That is right for a log or a cache. For any other, the export is refused.
"""

import numbers
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.sym_node import SymNode
from torch.utils import _pytree as pytree

from rushlight.errors import Error, ExportError
from rushlight.exir import agreement, graphs, patches
from rushlight.exir.equivalence import listing_as_traced
from rushlight.exir.examples import Example
from rushlight.exir.modules.eager import EagerModule
from rushlight.exir.modules.snapshot import Snapshot, attributes_of

type Traced = Callable[..., ExportedProgram]
"""Traces the module as it now is, in a context if it is given one."""

_LONG = 256


def constants_read(program: ExportedProgram) -> set[Any]:
    """The memory of the plain tensors, as opposed to buffers and parameters, that a trace uses."""
    stored = graphs.stored_tensors(program)
    return {
        graphs.memory_of(stored[node][1])
        for node, spec in graphs.inputs_of(program).items()
        if spec.kind == InputKind.CONSTANT_TENSOR and node in stored and node.users
    }


def refuse_if_missed(eager: EagerModule, paths: list[str], calls: list[Example]) -> None:
    """Make the calls twice, once putting the attributes back after each."""
    expected = _results(eager, calls, [])

    def is_missed(forgotten: list[str]) -> bool:
        actual = _results(eager, calls, forgotten)
        return len(actual) != len(expected) or bool(agreement.departures(actual, expected))

    _refuse_first(paths, is_missed)


def refuse_if_remembered(
    eager: EagerModule, paths: list[str], example: Example, traced: Traced
) -> None:
    """A few calls may not show that an attribute matters, so a later call is traced as well."""
    refuse_if_missed(eager, paths, example.repeated())
    module, from_inputs = eager.module, set[str]()
    traced(_noting_dependence(module, paths, from_inputs))
    with eager.restored():
        try:
            eager.call(example)
            before = Snapshot(module)
            eager.call(example)
            later = traced()
        except Exception:
            return
        attributes = {each.path: each for each in attributes_of(module) if each.path in paths}
        counters = {path: _counted(attributes[path].flat()[0], before, path) for path in attributes}
        growing = [path for path, each in attributes.items() if _grew(each.value, before, path)]

        def differs(change: Any) -> bool:
            try:
                return listing_as_traced(traced(change)) != listing_as_traced(later)
            except Error:
                return True

        def is_read(path: str) -> bool:
            tensors = filter(torch.is_tensor, attributes[path].flat()[0])
            return not constants_read(later).isdisjoint(map(graphs.memory_of, tensors))

        def depends_on_count(chosen: list[str]) -> bool:
            unknown = {path: counters[path] for path in chosen}
            return any(differs(_unknown_numbers(module, unknown, way)) for way in (True, False))

        _refuse_first(sorted(from_inputs & attributes.keys()), lambda some: any(map(is_read, some)))
        _refuse_first(
            growing, lambda some: differs(_lengthened([attributes[p].value for p in some]))
        )
        _refuse_first([path for path in counters if counters[path]], depends_on_count)


def _refuse_first(paths: list[str], matter: Callable[[list[str]], bool]) -> None:
    if paths and matter(paths):
        alone = (path for path in paths if len(paths) == 1 or matter([path]))
        raise ExportError(
            f"The model changes {next(alone, paths[0])} when it is called, and later calls depend "
            "on it. A file can keep only tensors of a fixed shape, so make it one from the start, "
            "as with register_buffer."
        )


def _results(eager: EagerModule, calls: list[Example], forgotten: list[str]) -> list[Any]:
    results: list[Any] = []
    with eager.restored() as snapshot:  # so each run draws the same random numbers
        for example in calls:
            try:
                results += eager.call(example)
            except Exception as error:
                results.append(type(error))
            for attribute in snapshot.changed():
                if attribute.path in forgotten:
                    snapshot.forget(attribute)
    return results


@contextmanager
def _noting_dependence(
    module: torch.nn.Module, paths: list[str], found: set[str]
) -> Iterator[None]:
    """Find the attributes that a trace leaves holding something of its inputs' values."""

    def note(_: torch.nn.Module, args: Any, kwargs: Any, results: Any) -> None:
        def nodes(values: Any) -> set[Node]:
            tracer = get_proxy_mode().tracer  # type: ignore[union-attr]
            tensors = filter(torch.is_tensor, pytree.tree_leaves(values))
            return {slot.proxy.node for x in tensors if (slot := get_proxy_slot(x, tracer, None))}

        reached = nodes((args, kwargs))
        pending = list(reached)
        while pending:
            users = (n for n in pending.pop().users if n.target is not torch.ops.aten.sym_size.int)
            pending += (new := [user for user in users if user not in reached])
            reached.update(new)
        held = (each for each in attributes_of(module) if each.path in paths)
        found.update(each.path for each in held if nodes(each.flat()[0]) & reached)

    with module.register_forward_hook(note, with_kwargs=True):
        yield


def _counted(leaves: list[Any], before: Snapshot, path: str) -> list[int]:
    """The positions of the numbers that one more call of the same kind has changed."""
    old = before.values[path][0] if path in before.values else []
    if len(old) != len(leaves):
        return []
    is_number = (isinstance(x, numbers.Real) and not isinstance(x, bool) for x in leaves)
    return [n for n, number in enumerate(is_number) if number and leaves[n] != old[n]]


def _grew(value: Any, before: Snapshot, path: str) -> bool:
    is_sequence = isinstance(value, list | deque) and path in before.values
    return is_sequence and len(value) > before.values[path][1].num_children


@contextmanager
def _lengthened(sequences: Collection[Any]) -> Iterator[None]:
    """As after many calls. A window may be used only once it is full."""
    for sequence in sequences:
        sequence.extend([sequence[-1]] * _LONG)
    yield


@contextmanager
def _unknown_numbers(
    module: torch.nn.Module, counters: dict[str, list[int]], answer: bool
) -> Iterator[None]:
    """Trace with symbols for the numbers, and give every question about them one answer."""
    symbols: set[Any] = set()

    def replace(*_: Any) -> None:
        for attribute in [each for each in attributes_of(module) if each.path in counters]:
            leaves, tree = attribute.flat()
            for n in counters[attribute.path]:
                dtype = torch.int64 if isinstance(leaves[n], numbers.Integral) else torch.float64
                leaves[n] = torch.empty((), dtype=dtype).item()
                symbols.update(leaves[n].node.expr.free_symbols)
            attribute.holder[attribute.key] = tree.unflatten(leaves)

    def answered(guard_bool: Callable[..., bool], node: SymNode, file: str, line: int) -> bool:
        return answer if node.expr.free_symbols & symbols else guard_bool(node, file, line)

    with (
        module.register_forward_pre_hook(replace, prepend=True),
        patches.applied(counters=answered),
    ):
        yield
