"""The module that is being exported: calling it, and tracing it with all that it remembers."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from rushlight.errors import Error, ExportError
from rushlight.exir import agreement, graphs, randomness
from rushlight.exir.examples import Example
from rushlight.exir.modules.attributes import StateAttributes, is_like, unknown_numbers
from rushlight.exir.modules.snapshot import Attribute, Snapshot, left_as_it_was
from rushlight.exir.ranges.equivalence import listing
from rushlight.exir.unchecked_kernels import CheckingBounds

Capture = Callable[[], ExportedProgram]
Run = Callable[[Example], list[Any]]

_CALLS = 3


class EagerModule:
    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._state = StateAttributes()
        self._written: list[torch.Tensor] = []
        """The stored tensors that a trace changes in place."""
        self._is_first = True

    @contextmanager
    def running(self) -> Iterator[Run]:
        """Calls give what `GraphRun`'s do. Afterwards, the module is as it was."""
        with self._calling():
            yield self._call

    @contextmanager
    def _calling(self) -> Iterator[Snapshot]:
        # PyTorch's fused transformer layers leave padded positions at zero, and its others do not.
        was_fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with (
                left_as_it_was(self.module, self._written) as snapshot,
                torch.no_grad(),
                torch.compiler.set_stance("force_eager"),
                warnings.catch_warnings(action="ignore"),
            ):
                yield snapshot
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fused)

    def _call(self, example: Example) -> list[Any]:
        inputs = example.copies()
        args, kwargs = example.tree.unflatten(inputs)
        with CheckingBounds():
            results = pytree.tree_leaves(self.module(*args, **kwargs))
        # A later call may change a result that is also state.
        return [*pytree.tree_map_only(torch.Tensor, torch.clone, results), *inputs]

    def capture(self, example: Example, capture: Capture) -> ExportedProgram:
        """Trace with all that the module remembers from call to call as state, or refuse."""
        is_first, self._is_first = self._is_first, False
        program = self._traced(capture)
        self._refuse_training_mode(program, capture)
        stored = graphs.stored_tensors(program)
        written = graphs.written_inputs(program.graph)
        self._written += [tensor for node, (_, tensor) in stored.items() if node in written]
        read = {
            graphs.memory_of(stored[node][1])
            for node, spec in graphs.inputs_of(program).items()
            if spec.kind == InputKind.CONSTANT_TENSOR and node in stored and node.users
        }

        tensors, others = self._changes(example, read)
        if tensors and not is_first:
            raise _cannot_keep(next(iter(tensors)), "only for some sizes. Register it as a buffer")
        for path, leaves in tensors.items():
            self._state.add(path, leaves)
        if tensors:
            program = self._traced(capture)
        if others:
            self._refuse_what_matters(others, example, capture, program)
        return program

    def _traced(
        self, capture: Capture, also: AbstractContextManager[Any] | None = None
    ) -> ExportedProgram:
        with (
            left_as_it_was(self.module),
            self._state.traced(self.module, _changes_shape),
            also or nullcontext(),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            return capture()

    def _refuse_training_mode(self, program: ExportedProgram, capture: Capture) -> None:
        """A layer such as DropPath has no operator of its own, but it draws only while training."""
        randomness.refuse_training_mode(randomness.training_nodes(program))
        draws = randomness.random_nodes(program)
        if not draws or not any(each.training for each in self.module.modules()):
            return
        with left_as_it_was(self.module):
            self.module.eval()
            lasting = [_identity(node) for node in randomness.random_nodes(self._traced(capture))]
        for identity in lasting:
            draws = _without_first(draws, identity)
        randomness.refuse_training_mode(draws)

    def _changes(self, example: Example, read: set[Any]) -> tuple[dict[str, list[Any]], list[str]]:
        """The attributes that a call changes: state, with its first value, and the rest."""
        tensors, others = {}, []
        with self._calling() as snapshot:
            try:
                self._call(example)
            except Exception:  # It may hold an operator that only the device has.
                return {}, []
            for attribute in snapshot.changed():
                if attribute.path in self._state:
                    continue
                if not _holds_like_tensors(attribute, snapshot):
                    others.append(attribute.path)
                elif not attribute.is_buffer:
                    tensors[attribute.path] = snapshot.values[attribute.path][0]
        # What is only written, such as a map of attention that is kept for a plot, is no state.
        return {
            path: leaves
            for path, leaves in tensors.items()
            if any(torch.is_tensor(leaf) and graphs.memory_of(leaf) in read for leaf in leaves)
        }, others

    def _refuse_what_matters(
        self, paths: list[str], example: Example, capture: Capture, program: ExportedProgram
    ) -> None:
        """The file forgets these attributes. That is right for a cache or a log, and no other."""
        calls = [example, *(example.varied(seed) for seed in range(1, _CALLS))]
        expected = self._results(calls, [])
        if not _agree(self._results(calls, paths), expected):
            alone = (path for path in paths if not _agree(self._results(calls, [path]), expected))
            raise _cannot_keep(next(alone, paths[0]))
        # A counter may matter only after many calls.
        with self._calling():
            self._call(example)
            snapshot = Snapshot(self.module)
            self._call(example)
            counters = [each.path for each in snapshot.changed() if _holds_numbers(each)]
        counters = [path for path in counters if path in Snapshot(self.module).values]
        if counters and self._depends_on(counters, capture, program):
            alone = (path for path in counters if self._depends_on([path], capture, program))
            raise _cannot_keep(next(alone, counters[0]))

    def _results(self, calls: list[Example], forgotten: list[str]) -> list[Any]:
        """Of all the calls in turn, with some attributes put back after each."""
        results: list[Any] = []
        with self._calling() as snapshot:
            torch.manual_seed(0), random.seed(0), np.random.seed(0)  # type: ignore[func-returns-value]
            for example in calls:
                try:
                    results += self._call(example)
                except Exception as error:
                    results.append(type(error))
                for attribute in snapshot.changed():
                    if attribute.path in forgotten:
                        snapshot.forget(attribute)
        return results

    def _depends_on(self, counters: list[str], capture: Capture, program: ExportedProgram) -> bool:
        def meaning(number: Any) -> Any:
            is_from_data = hasattr(number, "node") and number.node.hint is None
            return None if is_from_data else repr(number)

        try:
            unknown = self._traced(capture, unknown_numbers(self.module, counters))
        except Error:
            return True
        return listing(unknown, meaning) != listing(program, meaning)


def _identity(node: torch.fx.Node) -> Any:
    return node.target, graphs.module_path(node)


def _without_first(nodes: list[torch.fx.Node], identity: Any) -> list[torch.fx.Node]:
    first = next((node for node in nodes if _identity(node) == identity), None)
    return [node for node in nodes if node is not first]


def _holds_like_tensors(attribute: Attribute, before: Snapshot) -> bool:
    """Whether only tensors have changed, and those only in their elements."""
    if attribute.path not in before.values:
        return False
    (old, old_tree), (new, tree) = before.values[attribute.path], attribute.flat()
    pairs = zip(new, old, strict=False)
    return tree == old_tree and all(
        is_like(a, b) or (a is b and not isinstance(a, np.ndarray | set)) for a, b in pairs
    )


def _holds_numbers(attribute: Attribute) -> bool:
    return any(type(leaf) in (int, float) for leaf in attribute.flat()[0])


def _agree(actual: list[Any], expected: list[Any]) -> bool:
    return len(actual) == len(expected) and not any(
        map(agreement.departure, actual, expected, strict=True)
    )


def _cannot_keep(path: str, detail: str = "") -> ExportError:
    detail = detail or (
        "and later calls depend on it. A file can keep only tensors of a fixed shape, so make it "
        "one from the start, as with register_buffer"
    )
    return ExportError(f"The model changes {path} when it is called, {detail}.")


def _changes_shape(path: str) -> ExportError:
    return _cannot_keep(path, "to a value of another shape or type. State must keep both")
