"""Handing a whole program, or the parts that a partitioner tags, to a backend."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._higher_order_ops.executorch_call_delegate import executorch_call_delegate
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
)
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.utils import _pytree as pytree

from rushlight.errors import ExportError
from rushlight.exir import graphs
from rushlight.exir.backend.details import (
    DelegationSpec,
    Partitioner,
    PartitionResult,
    PreprocessResult,
    checked_specs,
    find_backend,
)
from rushlight.exir.backend.lowered import LoweredBackendModule
from rushlight.exir.backend.submodules import extract, restore_order
from rushlight.exir.borrowing import require_same_weights
from rushlight.exir.delegates import PARTITION
from rushlight.formats.checks import require_type
from rushlight.formats.schema import CompileSpec
from rushlight.turns import in_turn

TAG = "delegation_tag"


@in_turn
def to_backend(*args: Any, **kwargs: Any) -> Any:
    """Lower an edge program, which is left unchanged.

    `to_backend(backend_id, edge_program, compile_specs)` gives one `LoweredBackendModule`.
    `to_backend(edge_program, partitioner_instance)` gives a program that calls one for each tag.
    """
    names = ["backend_id", "edge_program", "compile_specs", "partitioner_instance"]
    if args:  # the keywords can only name what follows
        names = names[len(args) + isinstance(args[0], ExportedProgram) :]
    args += tuple(kwargs.pop(name) for name in names if name in kwargs)
    if kwargs:
        raise ExportError(f"to_backend got unknown or repeated arguments: {sorted(kwargs)}.")
    match args:
        case (str() as backend_id, ExportedProgram() as program, list() | tuple() as specs):
            specs = checked_specs(specs)
            result = find_backend(backend_id).preprocess(graphs.copy_program(program), list(specs))
            return _lowered(program, DelegationSpec(backend_id, specs), result)
        case (ExportedProgram() as program, Partitioner() as partitioner):
            return lower_partitions({"forward": program}, {"forward": partitioner})["forward"]
    raise ExportError(
        "to_backend takes (backend_id, program, compile_specs) or (program, partitioner), "
        f"not ({', '.join(type(argument).__name__ for argument in args)})."
    )


def tag_supported_nodes(
    program: ExportedProgram, is_supported: Callable[[Node], bool], spec: DelegationSpec
) -> dict[str, DelegationSpec]:
    """Tag the largest groups of supported calls, with their constants, for `PartitionResult`."""

    def belongs(node: Node) -> bool:
        if node.target is operator.getitem:
            return belongs(node.all_input_nodes[0])
        return node.op == "call_function" and is_supported(node)

    support = create_op_support(lambda _, node: belongs(node))
    groups = CapabilityBasedPartitioner(
        program.graph_module, support, allows_single_node_partition=True
    ).propose_partitions()
    tags = {node: f"tag{group.id}" for group in groups for node in group.nodes}
    return tagged_as(program, tags, spec).partition_tags


def tagged_as(
    program: ExportedProgram, tags: dict[Node, str], spec: DelegationSpec
) -> PartitionResult:
    for node, tag in tags.items():
        node.meta[TAG] = tag
    tag_constant_data(program)
    return PartitionResult(program, dict.fromkeys(tags.values(), spec))


def tag_constant_data(edge_program: ExportedProgram) -> None:
    """Give each constant the tag of a user, so that it moves into the partitions that read it."""
    for node in graphs.constants_of(edge_program):
        if tags := [user.meta[TAG] for user in node.users if user.meta.get(TAG)]:
            node.meta[TAG] = tags[0]


@dataclass
class _Partition:
    program: ExportedProgram
    spec: DelegationSpec
    call: Node
    result: PreprocessResult | None = None


def lower_partitions(
    programs: dict[str, ExportedProgram], partitioners: dict[str, Partitioner]
) -> dict[str, ExportedProgram]:
    """New programs for the methods that have a partitioner."""
    require_same_weights([programs[name] for name in partitioners])
    copies = {name: graphs.copy_program(programs[name]) for name in partitioners}
    partitions = {}
    for name, partitioner in partitioners.items():
        graphs.mark_shared_state(copies[name], programs.values())
        copies[name], tags = _run_partitioner(partitioner, copies[name])
        partitions[name] = _cut(copies[name], tags)

    for backend_id in {p.spec.backend_id: None for group in partitions.values() for p in group}:
        own = {
            name: chosen
            for name, group in partitions.items()
            if (chosen := [p for p in group if p.spec.backend_id == backend_id])
        }
        results = find_backend(backend_id).preprocess_multimethod(
            {name: [graphs.copy_program(p.program) for p in group] for name, group in own.items()},
            {name: [p.spec.compile_specs for p in group] for name, group in own.items()},
        )
        for name, group in own.items():
            for partition, result in zip(group, results[name], strict=True):
                partition.result = result
    return {name: _call_delegates(copies[name], partitions[name]) for name in partitioners}


def _run_partitioner(
    partitioner: Partitioner, program: ExportedProgram
) -> tuple[ExportedProgram, dict[str, DelegationSpec]]:
    require_type(partitioner, Partitioner, "partitioner", "a Partitioner")
    before = [(node.op, node.target) for node in program.graph.nodes]
    result = partitioner(program)
    require_type(result, PartitionResult, "the result of partition", "a PartitionResult")
    for tag, spec in result.partition_tags.items():
        require_type(spec, DelegationSpec, f"partition_tags[{tag!r}]", "a DelegationSpec")
        checked_specs(spec.compile_specs)
    tagged = result.tagged_exported_program
    if [(node.op, node.target) for node in tagged.graph.nodes] != before:
        raise ExportError(f"{type(partitioner).__name__} changed the graph. It may only tag nodes.")
    return tagged, result.partition_tags


def _cut(program: ExportedProgram, tags: dict[str, DelegationSpec]) -> list[_Partition]:
    groups: dict[str, list[Node]] = defaultdict(list)
    tagged = {node: node.meta.pop(TAG, None) for node in program.graph.nodes}
    for node, tag in tagged.items():
        if node.op != "call_function":
            continue
        if node.target is operator.getitem:
            # Lists cannot cross a delegate's boundary, so an item stays with its list.
            tag = tagged[node] = tagged[node.all_input_nodes[0]]
        if tag is not None:
            if tag not in tags:
                raise ExportError(f"{node.name} has the tag {tag!r}, which partition_tags lacks.")
            if node.target is executorch_call_delegate:
                groups[tag].append(node.all_input_nodes[0])
            groups[tag].append(node)

    specs = graphs.inputs_of(program)
    owned = {
        n: (specs[n], tensor) for n, tensor in graphs.constants_of(program).items() if tagged[n]
    }
    partitions = []
    for tag, nodes in groups.items():
        submodule, call = extract(program.graph_module, list(dict.fromkeys(nodes)), f"fused_{tag}")
        partitions.append(_Partition(_as_program(program, submodule, call, owned), tags[tag], call))
    restore_order(program.graph)
    graphs.erase_unused(owned)
    return partitions


def _as_program(
    parent: ExportedProgram,
    module: GraphModule,
    call: Node,
    owned: dict[Node, tuple[InputSpec, torch.Tensor]],
) -> ExportedProgram:
    """A submodule as a program that holds its constants, which `call` then stops passing."""
    sources = dict(zip(graphs.placeholders(module.graph), call.all_input_nodes, strict=True))
    held = {node: owned[source] for node, source in sources.items() if source in owned}
    given = [node for node in sources if node not in held]
    call.args = tuple(sources[node] for node in given)
    if given:
        for node in held:
            given[0].prepend(node)

    argument = graphs.signature_argument
    outputs = graphs.results(module.graph)
    module.graph.output_node().args = (tuple(outputs),)
    signature = ExportGraphSignature(
        [replace(spec, arg=argument(node)) for node, (spec, _) in held.items()]
        + [InputSpec(InputKind.USER_INPUT, argument(node), None) for node in given],
        [OutputSpec(OutputKind.USER_OUTPUT, argument(node), None) for node in outputs],
    )
    state: dict[Any, Any] = {}
    constants: dict[Any, Any] = {}
    for spec, tensor in held.values():
        (state if spec.target in parent.state_dict else constants)[spec.target] = tensor
    trees = pytree.tree_structure((tuple(given), {})), pytree.tree_structure(tuple(outputs))
    return ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=signature,
        state_dict=state,
        range_constraints=dict(parent.range_constraints),
        module_call_graph=[ModuleCallEntry("", ModuleCallSignature([], [], *trees))],
        constants=constants,
    )


def _call_delegates(program: ExportedProgram, partitions: list[_Partition]) -> ExportedProgram:
    module, graph = program.graph_module, program.graph
    names = (name for i in itertools.count() if not hasattr(module, name := f"lowered_module_{i}"))
    for partition, name in zip(partitions, names, strict=False):
        call = partition.call
        module.add_module(name, _lowered(partition.program, partition.spec, partition.result))
        with graph.inserting_before(call):
            delegate = graph.call_function(
                executorch_call_delegate, (graph.get_attr(name), *call.args)
            )
        delegate.meta = call.meta | {"val": tuple(call.meta["val"])}
        graphs.replace(call, delegate)
    lowered = graphs.with_graph_module(program, graphs.copy_graph_module(module))
    targets = {spec.target for spec in lowered.graph_signature.input_specs}
    for name in {spec.target for spec in program.graph_signature.input_specs} - targets:
        lowered.state_dict.pop(str(name), None)
        lowered.constants.pop(str(name), None)
    return lowered


def _lowered(program: ExportedProgram, spec: DelegationSpec, result: Any) -> LoweredBackendModule:
    if not isinstance(result, PreprocessResult):
        raise ExportError(
            f"{spec.backend_id}.preprocess must return a PreprocessResult, "
            f"not {type(result).__name__}."
        )
    specs: list[CompileSpec] = [*spec.compile_specs, *result.compile_specs]
    lowered = LoweredBackendModule(
        program, spec.backend_id, bytes(result.processed_bytes), specs, result.data_store_output
    )
    lowered.meta["debug_handle_map"] = result.debug_handle_map
    lowered.meta[PARTITION] = result.partition
    return lowered
