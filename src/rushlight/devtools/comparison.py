"""Each layer of a program against the float model that it came from."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Interpreter, Node

from rushlight.compiler.graph.lifting.instructions import Instructions
from rushlight.devtools.probes import Probe, find_layers, with_probes
from rushlight.errors import InputError
from rushlight.exir import graphs, randomness, tracing
from rushlight.formats import schema
from rushlight.formats.files import unchanged
from rushlight.formats.pte import ProgramFile
from rushlight.quantization import folding, mutations, unlifting
from rushlight.quantization.calibration import StatefulRun, flat_inputs
from rushlight.quantization.layers import WEIGHTED, weight_of
from rushlight.runtime import load
from rushlight.runtime.external import DataSources, ExternalData, FileSource, open_source
from rushlight.turns import in_turn


class Layer(NamedTuple):
    """Signal-to-noise ratios in decibels: 20 is an error of a tenth, and 40 of a hundredth."""

    module: str
    own: float
    """With the file's results for all earlier layers: what leaving this one in float would mend."""
    total: float
    """With the errors of earlier layers included."""
    quantized: bool


class Comparison(NamedTuple):
    layers: list[Layer]
    """Worst first."""
    outputs: list[float]
    """The ratio for each of the method's float results."""


@dataclass
class _Ratio:
    signal: float = 0
    noise: float = 0

    def add(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        finite = expected.isfinite()
        self.signal += float(expected[finite].double().square().sum())
        self.noise += float((actual.double() - expected)[finite].square().sum())

    @property
    def decibels(self) -> float:
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf


class _Measurement(Interpreter):
    """Runs the float model, and measures the file's layers. `follow` goes on from their results."""

    def __init__(self, module: GraphModule, probes: dict[Node, Probe], follow: bool) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.probes, self.follow = probes, follow
        self.ratios = {node: _Ratio() for node in probes}
        self.computed: dict[Node, torch.Tensor] = {}

    def run_node(self, node: Node) -> Any:
        expected = super().run_node(node)
        if node not in self.probes:
            return expected
        actual = _shaped_like(self.computed[node], expected, f"the layer {_name(node)}")
        if not self.probes[node].has_bias and (bias := graphs.arguments_of(node).get("bias")):
            actual = actual + self.env[bias]
        self.ratios[node].add(actual, expected)
        return actual if self.follow else expected


@in_turn
def compare(
    model: torch.nn.Module | ExportedProgram,
    program: FileSource,
    samples: Iterable[Any],
    method: str = "forward",
    data: DataSources = None,
) -> Comparison:
    """Run both on the samples, which are given as for calibration. A tuple is one sample.

    A module is traced with the first sample; give an exported program if their shapes vary.
    Layers inside delegates, branches and loops are not listed.
    """
    samples = [samples] if isinstance(samples, tuple | dict | torch.Tensor) else list(samples)
    if not samples:
        raise InputError("There are no samples to compare on.")
    contents, name = open_source(program, "the program")
    with unchanged([contents]):
        file = ProgramFile(bytes(contents), name)
    file.verify(method)
    plan = next(plan for plan in file.program.execution_plan if plan.name == method)
    instructions = Instructions(file, plan)

    source = mutations.functional(_traced(model, samples[0]))
    module = unlifting.unlift(source)
    folding.fold(module, _folded_norms(module, instructions))
    probes = _paired(module, find_layers(instructions))
    external = ExternalData(program, file.data, file.name, data)
    copy = with_probes(file, external, instructions, probes.values())
    execute = load(copy).methods[method].execute

    own, total = (_Measurement(module, probes, follow) for follow in (True, False))
    run_own, run_total = StatefulRun(source, own.run), StatefulRun(source, total.run)
    outputs: dict[int, _Ratio] = {}
    for number, sample in enumerate(samples, 1):
        inputs = flat_inputs(source, sample, f"Sample {number}")
        results = execute([x.clone() if torch.is_tensor(x) else x for x in inputs])
        own.computed = total.computed = dict(zip(probes, results[len(plan.outputs) :], strict=True))
        run_own(inputs)
        specs = source.graph_signature.output_specs
        pairs = zip(specs, run_total(inputs), strict=True)
        returned = [value for spec, value in pairs if spec.kind == OutputKind.USER_OUTPUT]
        if len(returned) > len(plan.outputs):
            raise InputError(f"{file.name} is not this model's: it has fewer results.")
        for index, expected in enumerate(returned):
            if torch.is_tensor(expected) and expected.is_floating_point():
                actual = results[len(plan.outputs) - len(returned) + index]
                actual = _shaped_like(actual, expected, f"result {index}")
                outputs.setdefault(index, _Ratio()).add(actual, expected)
    layers = [
        Layer(_name(node), own.ratios[node].decibels, total.ratios[node].decibels, probe.quantized)
        for node, probe in probes.items()
    ]
    layers.sort(key=lambda layer: layer.own)
    return Comparison(layers, [ratio.decibels for ratio in outputs.values()])


def _traced(model: torch.nn.Module | ExportedProgram, sample: Any) -> ExportedProgram:
    if not isinstance(model, ExportedProgram):
        sample = torch.utils._pytree.tree_map_only(np.ndarray, torch.tensor, sample)
        if isinstance(sample, dict):
            model = tracing.capture(model, (), sample)
        else:
            model = tracing.capture(
                model, sample if isinstance(sample, tuple | list) else (sample,)
            )
    randomness.refuse_training_mode(randomness.training_nodes(model))
    return model


def _folded_norms(module: GraphModule, instructions: Instructions) -> list[Node]:
    """The float model's batch norms that the file has folded away."""
    modules = instructions.info.modules
    present = {
        modules[position] if modules else None
        for position, call in enumerate(instructions.calls)
        if isinstance(call, schema.KernelCall) and "batch_norm" in instructions.name(call)
    }
    norms = folding.batch_norms(module)
    return [norm for norm in norms if present.isdisjoint((None, graphs.module_path(norm)))]


def _paired(module: GraphModule, probes: list[Probe]) -> dict[Node, Probe]:
    """Within each module, layers match in order, provided that both sides have equally many."""
    by_module: dict[str | None, tuple[list[Node], list[Probe]]] = {}
    for probe in probes:
        by_module.setdefault(probe.module, ([], []))[1].append(probe)
    for node in module.graph.nodes:
        if node.target in WEIGHTED and weight_of(node).op == "get_attr":
            path = None if None in by_module else graphs.module_path(node)
            by_module.setdefault(path, ([], []))[0].append(node)
    matched = (sides for sides in by_module.values() if len(sides[0]) == len(sides[1]))
    return {node: probe for sides in matched for node, probe in zip(*sides, strict=True)}


def _shaped_like(actual: Any, expected: torch.Tensor, what: str) -> torch.Tensor:
    if not torch.is_tensor(actual) or actual.numel() != expected.numel():
        raise InputError(f"The program is not this model's: {what} has another shape.")
    return actual.reshape(expected.shape)


def _name(node: Node) -> str:
    return graphs.module_path(node) or node.name
