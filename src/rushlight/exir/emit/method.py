"""Turning one edge program into one execution plan."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._higher_order_ops.executorch_call_delegate import executorch_call_delegate
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from rushlight.errors import UnsupportedError
from rushlight.exir import graphs, places, shapes
from rushlight.exir.config import ExecutorchBackendConfig
from rushlight.exir.delegates import delegation_of
from rushlight.exir.emit import boxed, scalars
from rushlight.exir.emit.alternatives import Alternatives
from rushlight.exir.emit.control import CONTROL_FLOW
from rushlight.exir.emit.out_variants import name_in_file, out_overload, out_variant
from rushlight.exir.emit.plan import PlanBuilder, Slot
from rushlight.exir.emit.storage import Storage, trained_names
from rushlight.exir.emit.trees import dump_tree
from rushlight.formats import schema
from rushlight.formats.metadata import Assertion, MethodInfo

aten = torch.ops.aten


class MethodEmitter:
    """Emits on construction. What it cannot emit is listed in `problems`, and skipped."""

    def __init__(
        self,
        name: str,
        traces: Sequence[ExportedProgram],
        storage: Storage,
        config: ExecutorchBackendConfig,
    ) -> None:
        """There are several `traces` if no one is right for all the sizes that the method takes."""
        self.problems: list[tuple[str, Node]] = []
        # The node behind each instruction.
        self.sources: list[Node] = []
        self._storage, self._config = storage, config
        self._planning = config.planning_for(name)
        self.builder = PlanBuilder(storage)
        self._slots: dict[Node, Any] = {}
        self._results: set[Node] = set()
        self._open: list[Node] = []
        self._assertions: list[Assertion] = []

        program, alternatives = traces[0], Alternatives(self, traces)
        self._sizes = alternatives.sizes[0]
        inputs = [
            self._input(alternatives, *each) for each in enumerate(graphs.user_inputs(program))
        ]
        outputs: list[Slot] = []
        with self._emitting(program.graph.output_node()):
            results = alternatives.emit(inputs)
            if not self._planning.alloc_graph_output:
                for result in results:
                    self.builder.unplan(result)
            outputs = [
                *(inputs[n] for n in _mutated_inputs(traces)),
                *results,
                *self._trained(program),
            ]

        if trained_names(program):
            # The inference program may need tensors that training never reads.
            self._lookup(list(graphs.stored_tensors(program)))

        trees = schema.ContainerMetadata(*map(dump_tree, program.call_spec))
        self.plan = self.builder.finish(name, inputs, outputs, trees, self._planning.alignment)
        if config.emit_stacktrace:
            self.plan.chains[0].stacktrace = [_frames(node) for node in self.sources]
        modules = [graphs.module_path(node) for node in self.sources]
        self.info = MethodInfo(alternatives.inputs, alternatives.symbols, modules)
        self.info.delegation = delegation_of(program)
        self.info.delegate_results = self.builder.delegate_results or None
        self.info.assertions = self._assertions or None

    def trace(
        self,
        program: ExportedProgram,
        sizes: shapes.Sizes,
        operands: list[Slot],
        inputs: list[Slot],
    ) -> list[Slot]:
        """Emit one trace, with its write-backs, and give its results."""
        self._sizes, nodes = sizes, graphs.user_inputs(program)
        self._slots.update(zip(nodes, operands, strict=True))
        self._emit_calls(program.graph)
        return self._outputs(program, dict(zip(nodes, inputs, strict=True)))

    def check(self, condition: Any, message: str) -> None:
        scalars.emit_assertion(self.builder, condition, message)
        self._assertions.append(Assertion(len(self.builder.instructions) - 1, message))

    def inline(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        self._slots.update(zip(graphs.placeholders(graph), arguments, strict=True))
        self._emit_calls(graph)
        return self._lookup(graphs.results(graph))

    def _emit_calls(self, graph: Graph) -> None:
        self._results.update(graphs.results(graph))
        needed = self._needed_nodes(graph)
        for node in graph.nodes:
            if node in needed and node.op in ("call_function", "call_module", "call_method"):
                with self._emitting(node):
                    self._slots[node] = self._call(node)

    @contextmanager
    def _emitting(self, node: Node) -> Iterator[None]:
        self._attribute_instructions()
        self._open.append(node)
        try:
            yield
        except UnsupportedError as error:
            self.problems.append((str(error), node))
            self._slots[node] = pytree.tree_map(self._stand_in, node.meta.get("val"))
        self._attribute_instructions()
        self._open.pop()

    def _attribute_instructions(self) -> None:
        self.sources += self._open[-1:] * (len(self.builder.instructions) - len(self.sources))

    def _stand_in(self, example: Any) -> Slot:
        """A value in place of one that could not be emitted, so that later nodes are still seen."""
        try:
            slot = self.allocate(example)
        except UnsupportedError:
            slot = self.builder.tensor(torch.float32, [0])
        if isinstance(tensor := self.builder.values[slot.index].val, schema.Tensor):
            shape = self.builder.literal(tensor.sizes, torch.ListType.ofInts())
            self.builder.call("aten::empty", "out", [shape, self.builder.literal(None), slot, slot])
        return slot

    def _needed_nodes(self, graph: Graph) -> set[Node]:
        """Every node but the assertions that the file's ranges enforce, and what only they use."""
        needed: set[Node] = set()
        for node in reversed(graph.nodes):
            if node.target is aten._assert_scalar.default:
                keep = not self._sizes.always_holds(node.args[0])
            else:
                keep = not node.users or not needed.isdisjoint(node.users)
            if keep:
                needed.add(node)
        return needed

    def _lookup(self, argument: Any) -> Any:
        return torch.fx.map_arg(argument, self._slot_of)

    def _slot_of(self, node: Node) -> Any:
        if node in self._storage.stored:
            return self.builder.stored(self._storage.stored[node])
        if node.op == "get_attr":
            return graphs.attribute_of(node)
        if node not in self._slots:
            raise UnsupportedError(f"{node.name}, which is neither a tensor nor a number")
        return self._slots[node]

    def _input(self, alternatives: Alternatives, position: int, node: Node) -> Slot:
        with self._emitting(node):
            self._slots[node] = alternatives.input(position, self._planning.alloc_graph_input)
        return self._slots[node]

    def allocate(self, example: Any, planned: bool = True) -> Slot:
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self.builder.literal(example.node.pytype(example.node.hint or 0))
        if not isinstance(example, torch.Tensor):
            return self.builder.literal(example)
        sizes: Any = [self._sizes.upper_bound(size) for size in example.shape]
        if None in sizes:
            raise UnsupportedError(
                "a size that depends on an input's value and has no upper bound "
                "(give it one with torch._check(size <= limit))"
            )
        return self.builder.tensor(example.dtype, sizes, shapes.is_static(example), planned)

    def _call(self, node: Node) -> Any:
        target: Any = node.target
        if target is executorch_call_delegate:
            return self._delegate(node)
        if target in CONTROL_FLOW:
            return CONTROL_FLOW[target](self, node, *self._lookup(node.args))
        if isinstance(target, HigherOrderOperator):
            if target.name().startswith("auto_functionalized"):
                raise UnsupportedError(f"{node.args[0]}, a custom operator that changes its inputs")
            raise UnsupportedError(f"the higher-order operator {target.name()}")
        if target is operator.getitem:
            container, key = self._lookup(node.args)
            return container[key]
        if target is aten._assert_scalar.default:
            return self.check(*self._lookup(node.args))
        if boxed.needs_boxing(target, node.args, node.meta.get("val")):
            args = self._lookup(node.args)
            return self._bounded(
                boxed.emit_boxed(self.builder, target, args, node.meta["val"]), node
            )
        if scalars.is_scalar_operation(target):
            args = self._lookup(node.args)
            result = scalars.emit_scalar_operation(self.builder, target, args, node.meta["val"])
            return self._bounded(result, node) if target in scalars.ROUNDINGS else result
        # A result needs memory of its own: write-backs and the next call reuse its source's.
        aliases = self._config.remove_view_copy and node not in self._results
        if target is aten.view_copy.default and aliases:
            return self._view(node)
        if isinstance(target, OpOverload):
            return self._kernel(node, target)
        raise UnsupportedError(f"the Python function {getattr(target, '__name__', target)}")

    def _bounded(self, number: Slot, node: Node) -> Slot:
        return scalars.emit_bounds(self.builder, number, *self._sizes.bounds(node.meta["val"]))

    def _kernel(self, node: Node, functional: OpOverload) -> Any:
        example = node.meta.get("val")
        leaves = pytree.tree_leaves(example)
        if functional._schema.is_mutable:
            raise UnsupportedError(f"{functional}, which changes its inputs")
        if example is None or not all(leaf is None or torch.is_tensor(leaf) for leaf in leaves):
            raise UnsupportedError(f"{functional}, whose results are not tensors")
        variant = out_variant(functional)
        if variant is None and functional.namespace in ("aten", "prims"):
            raise UnsupportedError(f"{functional}, which has no out variant")

        builder, declared = self.builder, (variant or functional)._schema
        given = graphs.arguments_of(node)
        if functional.namespace == "aten":
            given["non_blocking"] = False  # It means nothing on a CPU, and ExecuTorch refuses True.
        args = [
            builder.literal(self._lookup(given[parameter.name]), parameter.type)
            for parameter in declared.arguments
            if not parameter.is_out
        ]
        # An out variant needs a tensor even for a result that was not asked for.
        unused = lambda: builder.tensor(next(filter(torch.is_tensor, leaves)).dtype, [0])  # noqa: E731
        result = pytree.tree_map(lambda e: unused() if e is None else self.allocate(e), example)
        outs = result if len(functional._schema.returns) > 1 else [result]
        args += [out if isinstance(out, Slot) else builder.tensor_list(out) for out in outs]
        args.append(result if isinstance(result, Slot) else builder.tensor_list(result))
        if functional is aten.max_pool2d_with_indices_backward.default:
            # ExecuTorch's kernel adds to whatever its output held before.
            zeros = [args[1], builder.literal(0), builder.literal(None), result, result]
            builder.call("aten::full_like", "out", zeros)
        builder.call(name_in_file(functional), out_overload(variant or functional), args)
        return result

    def _view(self, node: Node) -> Slot:
        source, sizes = self._lookup(tuple(graphs.arguments_of(node).values()))
        shape = self.builder.literal(sizes, torch.ListType.ofInts())
        view = self.allocate(node.meta["val"], planned=False)
        self.builder.alias(view, source)
        self.builder.call("executorch_prim::et_view", "default", [source, shape, view])
        return view

    def _delegate(self, node: Node) -> Any:
        lowered = graphs.attribute_of(node.all_input_nodes[0])
        inputs = pytree.tree_leaves(self._lookup(node.args[1:]))
        args = [self.builder.literal(value) for value in inputs]
        result = pytree.tree_map(self.allocate, node.meta["val"])
        payload = schema.BackendDelegateDataReference(
            schema.DataLocation.INLINE, self._storage.payloads.add(lowered.processed_bytes)
        )
        specs = [schema.CompileSpec(spec.key, spec.value) for spec in lowered.compile_specs]
        delegate = schema.BackendDelegate(lowered.backend_id, payload, specs)
        self.builder.call_delegate(delegate, args, pytree.tree_leaves(result))
        return result

    def _outputs(self, program: ExportedProgram, inputs: dict[Node, Slot]) -> list[Slot]:
        """Write mutations back, and give the results."""
        stored = {spec.target: node for node, spec in graphs.inputs_of(program).items()}
        given = {node.name: slot for node, slot in inputs.items()}
        # Every value is settled before the first write-back can overwrite it.
        values = [self._settled(value) for value in graphs.results(program.graph)]
        results = []
        for spec, value in zip(program.graph_signature.output_specs, values, strict=True):
            if spec.kind in graphs.STATE_MUTATIONS:
                destination = self._slot_of(stored[spec.target])
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                destination = given[str(spec.target)]
            else:
                results.append(value)
                continue
            blocking = self.builder.literal(False)
            self.builder.call("aten::copy_", "", [destination, value, blocking, destination])
        return results

    def _trained(self, program: ExportedProgram) -> list[Slot]:
        stored = {spec.target: node for node, spec in graphs.inputs_of(program).items()}
        return [self._slot_of(stored[name]) for name in trained_names(program)]

    def _settled(self, result: Any) -> Slot:
        """A result's slot. Inputs and stored tensors are copied: they are not ours to hand out."""
        slot = self.builder.literal(self._lookup(result))
        if not (isinstance(result, Node) and result.op == "placeholder"):
            return slot
        if not torch.is_tensor(result.meta.get("val")):
            return slot
        copy = self.allocate(result.meta["val"])
        self.builder.assign(copy, slot)
        return copy


def _mutated_inputs(traces: Sequence[ExportedProgram]) -> list[int]:
    """Their positions. A method returns these ahead of its results."""
    return sorted(
        {
            position
            for program in traces
            for position, node in enumerate(graphs.user_inputs(program))
            if node.name in program.graph_signature.user_inputs_to_mutate.values()
        }
    )


def _frames(node: Node) -> schema.FrameList:
    frames = places.FRAME.findall(node.meta.get("stack_trace") or "")
    return schema.FrameList([schema.Frame(file, int(line), *rest) for file, line, *rest in frames])
