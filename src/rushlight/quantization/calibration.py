"""Checking samples of a method's inputs, and running them past its observers."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch._export.utils import _check_input_constraints_for_graph
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx._pytree import tree_flatten_spec
from torch.utils import _pytree as pytree

from rushlight.errors import ExportError, InputError
from rushlight.exir import graphs, tracing
from rushlight.exir.examples import Example
from rushlight.exir.interpreter import fails
from rushlight.exir.ranges.coverage import attached_coverage

_MOST_PARTS = 16
_ADVICE = "Give calibration a list of typical inputs, such as [(x1,), (x2,)]."


class StatefulRun:
    """Calls an unlifted module. The state starts afresh, and carries from call to call."""

    def __init__(self, program: ExportedProgram, module: Callable[..., Any]) -> None:
        self._module, self._specs = module, program.graph_signature.output_specs
        self._state = dict(graphs.state_of(program).values())

    def __call__(self, inputs: list[Any]) -> Any:
        with torch.no_grad():
            results = self._module(*self._state.values(), *inputs)
        for spec, result in zip(self._specs, results, strict=True):
            if spec.kind in graphs.STATE_MUTATIONS:
                self._state[str(spec.target)] = result
        return results


def calibrate(
    program: ExportedProgram,
    observed: GraphModule,
    samples: Any,
    progress: Callable[[str], None],
    label: str = "",
) -> None:
    if samples is None:
        raise ExportError(f"Static quantization has no calibration data{label}. {_ADVICE}")
    run = StatefulRun(program, observed)
    for what, inputs in checked_samples(program, samples, progress, label):
        with tracing.failures_as_export_errors(f"{what} made the model fail"):
            run(inputs)


def checked_samples(
    program: ExportedProgram, samples: Any, progress: Callable[[str], None], label: str
) -> Iterator[tuple[str, list[Any]]]:
    """What to call each sample in an error, and its inputs, flat."""
    if not isinstance(samples, Iterable) or isinstance(samples, str | Mapping):
        raise ExportError(f"calibration{label} cannot be a {type(samples).__name__}. {_ADVICE}")
    count = 0
    try:
        total = f" of {length}" if (length := operator.length_hint(samples)) else ""
    except NotImplementedError:  # a dataset that streams
        total = ""
    for count, sample in enumerate(samples, 1):
        progress(f"Calibrating{label}: sample {count}{total}")
        what = f"Calibration sample {count}{label}"
        for number, inputs in enumerate(
            _for_this_trace(program, flat_inputs(program, sample, what))
        ):
            yield f"Part {number + 1} of {what.lower()}" if number else what, inputs
    if not count:
        raise ExportError(f"The calibration data{label} is empty. {_ADVICE}")


def _for_this_trace(program: ExportedProgram, inputs: list[Any]) -> Iterator[list[Any]]:
    """A sample whose sizes belong to another of the method's traces is cut or repeated to fit."""
    coverage = attached_coverage(program)
    sizes = {axis: axis.size_in(inputs) for axis in coverage.example} if coverage else {}
    if not coverage or coverage.admits(sizes):
        yield inputs
        return
    symbols, own = coverage.declaration.ranges, coverage.example
    axes_of = coverage.declaration.axes_of
    changed = (sizes | {axis: own[axis] for axis in axes_of(symbol)} for symbol in symbols)
    fitting = next(filter(coverage.admits, changed), own)
    parts = max(
        sizes[axis] // size if size and axis.dim is not None else 1
        for axis, size in fitting.items()
    )
    for part in range(min(max(parts, 1), _MOST_PARTS)):
        attempts = Example(inputs, program.call_spec.in_spec).attempts_at(fitting, part)
        # Cutting a sample may leave a length or an index out of range.
        yield from islice((each.leaves for each in attempts if not fails(program, [each])), 1)


def flat_inputs(program: ExportedProgram, sample: Any, what: str) -> list[Any]:
    """A sample is the arguments in order, a dict of them by name, or the only one by itself."""
    positional, keywords = program.call_spec.in_spec.children()
    specs = [*positional.children(), *keywords.children()]
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or keywords.context
    if isinstance(sample, Mapping) and len(names) == len(specs) and sample.keys() >= set(names):
        sample = [sample[name] for name in names]
    elif isinstance(sample, Mapping) and (len(specs) != 1 or specs[0].is_leaf()):
        raise InputError(f"{what} has the inputs {list(sample)}, but the model takes {names}.")
    elif not isinstance(sample, tuple | list):
        sample = [sample]
    if len(sample) != len(specs):
        raise InputError(f"{what} has {len(sample)} inputs, but the model takes {names}.")
    try:
        leaves = [
            leaf for pair in zip(sample, specs, strict=True) for leaf in tree_flatten_spec(*pair)
        ]
    except (KeyError, IndexError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} is not nested as the example is: {error}") from error

    nodes, labels = graphs.user_inputs(program), graphs.input_names(program)
    coverage = attached_coverage(program)
    dynamic = coverage.declaration.extents if coverage else {}
    inputs = [
        _checked(*each, what, [axis.dim for axis in dynamic if axis.input == position])
        for position, each in enumerate(zip(leaves, nodes, labels, strict=True))
    ]
    if coverage and dynamic:
        if objection := coverage.declaration.objection({a: a.size_in(inputs) for a in dynamic}):
            raise InputError(f"{what} has the wrong shape: {objection}.")
        return inputs
    keywords_key: Any = pytree.SequenceKey(1)
    paths: Any = [
        ((keywords_key, pytree.MappingKey(n)), x) for n, x in zip(labels, inputs, strict=True)
    ]
    try:
        _check_input_constraints_for_graph(nodes, paths, program.range_constraints)
    except RuntimeError as error:
        raise InputError(f"{what} has the wrong shape or value: {error}") from error
    return inputs


def _checked(
    value: Any, node: torch.fx.Node, name: str, what: str, dynamic: list[int | None]
) -> Any:
    example = node.meta.get("val")
    if not isinstance(example, torch.Tensor):
        return value
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise InputError(f"{what}: {name} must be a tensor, not a {type(value).__name__}.")
    tensor = value.detach() if isinstance(value, torch.Tensor) else torch.tensor(value.copy())
    fixed = [
        n if isinstance(n, int) and dim not in dynamic else None
        for dim, n in enumerate(example.shape)
    ]
    if len(fixed) != tensor.dim() or any(
        size not in (None, given) for size, given in zip(fixed, tensor.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in fixed)
        raise InputError(
            f"{what} has the wrong shape: {name} must be [{wanted}], not {list(tensor.shape)}."
        )
    # Whole numbers for a float input are most often pixels that were never normalised.
    if tensor.is_floating_point() != example.is_floating_point():
        raise InputError(f"{what}: {name} must be {example.dtype}, not {tensor.dtype}.")
    if tensor.isnan().any():
        raise InputError(f"{what} holds NaN in {name}.")
    # A mask may hold minus infinity.
    if tensor.is_floating_point() and tensor.isposinf().any():
        raise InputError(f"{what} holds infinity in {name}.")
    return tensor.to(example.dtype).contiguous()
