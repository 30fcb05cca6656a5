"""Turning a set of edge programs into one `schema.Program`."""

from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from rushlight.errors import ExportError, UnsupportedError
from rushlight.exir import edge, graphs
from rushlight.exir.config import ExecutorchBackendConfig
from rushlight.exir.delegates import called_by
from rushlight.exir.emit.method import MethodEmitter
from rushlight.exir.emit.output import EmitterOutput
from rushlight.exir.emit.plan import PlanBuilder
from rushlight.exir.emit.storage import Storage, trained_names
from rushlight.exir.emit.trees import dump_tree
from rushlight.exir.methods import Programs, by_method
from rushlight.exir.ranges.coverage import first_traces, traces_of
from rushlight.formats import schema
from rushlight.formats.metadata import Metadata
from rushlight.turns import in_turn


@in_turn
def emit_program(
    methods: Programs,
    emit_stacktrace: bool = False,
    prim_getters: dict[str, Any] | None = None,
    emit_mutable_buffer_names: bool = False,
) -> EmitterOutput:
    """Plan and emit edge programs. `prim_getters` gives the constant methods."""
    config = ExecutorchBackendConfig(
        emit_stacktrace=emit_stacktrace, emit_mutable_buffer_names=emit_mutable_buffer_names
    )
    programs = {name: graphs.copy_program(program) for name, program in by_method(methods).items()}
    for program in programs.values():
        edge.normalise(program)
    emission = Emission(programs, prim_getters or {}, config)
    emission.refuse_problems()
    return emission.output


class Emission:
    """A program with all of its tensors inside, and what had to be left out of it."""

    @in_turn
    def __init__(
        self,
        methods: dict[str, ExportedProgram],
        constant_methods: dict[str, Any],
        config: ExecutorchBackendConfig,
        properties: dict[str, Any] | None = None,
    ) -> None:
        constant_methods = {**_training_methods(methods), **constant_methods}
        if not methods and not constant_methods:
            raise ExportError("A program needs at least one method.")
        if both := sorted(methods.keys() & constant_methods.keys()):
            raise ExportError(f"{both} name both a method and a constant method.")
        planning = [config.planning_for(name) for name in first_traces(methods)]
        self.storage = storage = Storage(
            methods,
            alignment=max((options.alignment for options in planning), default=1),
            share_by_name=any(options.share_mutable_buffers for options in planning),
        )
        emitters = {
            name: MethodEmitter(name, list(traces_of(name, methods).values()), storage, config)
            for name in sorted(first_traces(methods))
        }
        self.problems = [problem for emitter in emitters.values() for problem in emitter.problems]
        plans = [emitter.plan for emitter in emitters.values()]
        plans += [_constant_plan(name, value, storage) for name, value in constant_methods.items()]

        def by_instruction(describe: Any) -> dict[str, dict[int, Any]]:
            return {
                name: {
                    index: description
                    for index, node in enumerate(emitter.sources)
                    if (description := describe(node)) is not None
                }
                for name, emitter in emitters.items()
            }

        states = [schema.Buffer(data) for data in (b"", *storage.initial_states.buffers)]
        self.output = EmitterOutput(
            program=schema.Program(
                version=0,
                execution_plan=plans,
                constant_buffer=[schema.Buffer(data) for data in (b"", *storage.constants.buffers)],
                backend_delegate_data=[
                    schema.BackendDelegateInlineData(data) for data in storage.payloads.buffers
                ],
                segments=[],
                constant_segment=schema.SubsegmentOffsets(0, []),
            ),
            debug_handle_map=by_instruction(_debug_handles),
            method_to_delegate_debug_id_map=by_instruction(_delegate_description),
            instruction_id_to_num_outs_map=by_instruction(_result_count),
            mutable_data=states if len(states) > 1 else None,
            external_constant_buffer=[],
            external_constant_map={},
            metadata=Metadata(
                {name: emitter.info for name, emitter in emitters.items()}, dict(properties or {})
            ),
        )

    def refuse_problems(self) -> None:
        graphs.refuse_nodes("A .pte cannot express:", self.problems)


def _constant_plan(name: str, value: Any, storage: Storage) -> schema.ExecutionPlan:
    builder = PlanBuilder(storage)
    leaves, tree = pytree.tree_flatten(value)
    try:
        outputs = [builder.literal(leaf) for leaf in leaves]
    except UnsupportedError as error:
        raise UnsupportedError(f"The constant method {name!r} returns {error}.") from None
    return builder.finish(name, [], outputs, schema.ContainerMetadata("", dump_tree(tree)))


def _training_methods(methods: dict[str, ExportedProgram]) -> dict[str, Any]:
    """The constant methods that say where a joint graph's gradients and parameters start."""
    constants: dict[str, Any] = {}
    for name, program in methods.items():
        if parameters := trained_names(program):
            specs = program.graph_signature.output_specs
            kinds = [spec.kind for spec in specs if spec.kind not in graphs.STATE_MUTATIONS]
            if OutputKind.GRADIENT_TO_USER_INPUT in kinds:
                raise UnsupportedError(
                    f"Method {name!r} computes gradients of its inputs. Detach the example inputs."
                )
            constants[f"__et_training_gradients_index_{name}"] = len(kinds) - len(parameters)
            constants[f"__et_training_parameters_index_{name}"] = len(kinds)
            constants[f"__et_training_fqn_{name}"] = parameters
    return constants


def _debug_handles(node: Node) -> int | list[int] | None:
    original = getattr(called_by(node), "original_module", None)
    if original is None:
        return node.meta.get("debug_handle")
    return [n.meta["debug_handle"] for n in original.graph.nodes if "debug_handle" in n.meta]


def _delegate_description(node: Node) -> dict[str, Any] | None:
    if (lowered := called_by(node)) is None:
        return None
    return {"name": lowered.backend_id, "delegate_map": lowered.meta.get("debug_handle_map") or {}}


def _result_count(node: Node) -> int:
    return len(pytree.tree_leaves(node.meta.get("val")))
