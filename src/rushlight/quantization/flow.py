"""The steps from float programs to quantized ones."""

import copy
import difflib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from rushlight.errors import ExportError
from rushlight.exir import graphs, tracing
from rushlight.exir.borrowing import remember_weights
from rushlight.exir.ranges.coverage import first_traces, traces_of
from rushlight.quantization import blocks, folding, mutations, observers, ranges, unlifting
from rushlight.quantization.calibration import calibrate
from rushlight.quantization.layers import is_within
from rushlight.quantization.quantizers import (
    DynamicInt8Quantizer,
    Int4Quantizer,
    Int8Quantizer,
    LayerQuantizer,
)
from rushlight.quantization.report import Report
from rushlight.quantization.statistics import round_with_feedback
from rushlight.turns import in_turn

Methods = dict[str, ExportedProgram]


@in_turn
def quantize(
    methods: Methods,
    scheme: str | Quantizer,
    calibration: Any = None,
    keep_float: Collection[str] = (),
    for_delegate: bool = False,
    progress: Callable[[str], None] = lambda stage: None,
) -> tuple[Methods, Report]:
    """Quantized copies of programs by method name, and a report of what stayed in float."""
    kept = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    if isinstance(scheme, LayerQuantizer):
        scheme = copy.copy(scheme)
        kept = scheme.keep_float = [*scheme.keep_float, *kept]
    quantizer = _quantizer(scheme, kept, for_delegate)
    _require_modules(methods, kept)
    samples = _by_method(calibration, methods)
    methods = {name: mutations.functional(blocks.inlined(each)) for name, each in methods.items()}
    modules, report = {}, Report()
    chosen: observers.Chosen = {}
    for name, program in methods.items():
        graphs.mark_shared_state(program, methods.values())
        label = f" for {name}" if len(methods) > 1 else ""
        progress(f"Quantizing{label}")
        with _quantizing():
            module = unlifting.unlift(program)
            folding.fold(module, folding.batch_norms(module))
            report.note_objections(module, quantizer, kept)
            module = modules[name] = prepare_pt2e(module, quantizer)
            if not isinstance(quantizer, LayerQuantizer):
                _bypass_observers(module, kept)
            for observer in module.modules():
                if isinstance(observer, observers.Int4WeightObserver):
                    observer.chosen = chosen
            if isinstance(quantizer, Int8Quantizer):
                ranges.observe_apart(module)
            if _observe_weights(module):
                calibrate(program, module, samples.get(name), progress, label)
            elif samples.get(name) is not None:
                round_with_feedback(program, module, samples[name], progress, label)
            if isinstance(quantizer, Int8Quantizer):
                report.note_float_inputs(ranges.settle(module, quantizer.for_delegate))
    # Only now, as one method's samples may decide how another's weights round.
    for name, module in modules.items():
        with _quantizing():
            module = convert_pt2e(module)
            report.note_results(module, is_alternative=name not in first_traces(methods))
            methods[name] = unlifting.relift(methods[name], module)
    remember_weights(methods.values())
    return methods, report


@contextmanager
def _quantizing() -> Iterator[None]:
    with tracing.failures_as_export_errors("Quantizing failed"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch(ao)?\.")
        yield


def _quantizer(scheme: Any, kept: list[str], for_delegate: bool) -> Quantizer:
    named: dict[str, Quantizer] = {
        "int8": Int8Quantizer(kept, for_delegate),
        "int8-dynamic": DynamicInt8Quantizer(kept),
        "int4": Int4Quantizer(kept, for_delegate),
    }
    if isinstance(scheme, str) and scheme in named:
        return named[scheme]
    if not isinstance(scheme, Quantizer):
        raise ExportError(
            f"quantize must be one of {list(named)} or an instance of torchao's PT2E Quantizer, "
            f"not {scheme!r}."
        )
    return scheme


def _require_modules(methods: Methods, names: list[str]) -> None:
    nodes = [node for program in methods.values() for node in graphs.all_nodes(program.graph)]
    paths = {tuple(path.split(".")) for node in nodes for path in graphs.modules_around(node)}
    known = {".".join(path[: end + 1]) for path in paths for end in range(len(path))} - {""}
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, cutoff=0)
            raise ExportError(
                f"keep_float names {name!r}, but the model runs no such module. "
                f"The nearest names are {nearest}."
            )


def _by_method(calibration: Any, programs: Methods) -> Mapping[str, Any]:
    """Each of a method's traces goes through all of its samples."""
    methods = first_traces(programs)
    if not isinstance(calibration, Mapping) or not calibration.keys() <= methods.keys():
        if calibration is not None and len(methods) > 1:
            raise ExportError(f"calibration must be a dict of samples by method: {list(methods)}.")
        calibration = dict.fromkeys(methods, calibration)
    by_trace: dict[str, Any] = {}
    for method, samples in calibration.items():
        traces = traces_of(method, programs)
        is_spent_by_one = len(traces) > 1 and isinstance(samples, Iterator)
        by_trace |= dict.fromkeys(
            traces, list(map(copy.deepcopy, samples)) if is_spent_by_one else samples
        )
    return by_trace


def _bypass_observers(module: GraphModule, kept: list[str]) -> None:
    """Keep modules in float under a quantizer that knows nothing of `keep_float`."""
    for node in module.graph.nodes:
        if node.op == "call_function" and is_within(node, kept):
            for source in node.all_input_nodes:
                if observers.observer_at(module, source):
                    node.replace_input_with(source, source.all_input_nodes[0])
                    graphs.erase_unused([source])
    module.recompile()


def _observe_weights(module: GraphModule) -> bool:
    """Show observers the constants that they watch. Are any left that need to see real inputs?"""
    waiting = False
    for node in module.graph.nodes:
        observer = observers.observer_at(module, node)
        if not observer or isinstance(observer, observers.Rewriter):
            continue
        if (source := node.all_input_nodes[0]).op == "get_attr":
            with torch.no_grad():
                observer(unlifting.tensor_of(module, source))
        elif not getattr(observer, "is_dynamic", False):
            waiting = True
    return waiting
