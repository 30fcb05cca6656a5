"""Edge programs, and the steps from `torch.export` to a finished program."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch._ops import OpOverload
from torch.export import ExportedProgram

from rushlight.errors import ExportError, UnsupportedError
from rushlight.exir import edge
from rushlight.exir.backend.details import Partitioner
from rushlight.exir.backend.lowering import lower_partitions
from rushlight.exir.config import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    Pass,
    config_or_default,
)
from rushlight.exir.covering.programs import to_covered_edge
from rushlight.exir.delegates import named_data_of
from rushlight.exir.executorch_program import ExecutorchProgramManager, Methods
from rushlight.exir.methods import Programs, by_method
from rushlight.exir.pass_base import run_passes
from rushlight.exir.ranges.coverage import attached_coverage
from rushlight.formats.checks import list_of
from rushlight.turns import in_turn

Passes = Sequence[Pass] | Pass


class EdgeProgramManager(Methods):
    """Methods in the edge dialect. Each step returns a new manager and leaves this one alone."""

    @in_turn
    def __init__(
        self,
        edge_programs: Programs,
        constant_methods: dict[str, Any] | None = None,
        compile_config: EdgeCompileConfig | None = None,
    ) -> None:
        super().__init__(by_method(edge_programs), constant_methods)
        self.compile_config = config_or_default(compile_config, EdgeCompileConfig, "compile_config")
        for program in self._programs.values():
            edge.check_validity(program, self.compile_config)

    @in_turn
    def transform(
        self, passes: Passes | dict[str, Passes], compile_config: EdgeCompileConfig | None = None
    ) -> EdgeProgramManager:
        chosen = _for_each_method(passes, self._programs)
        changed = {name: run_passes(self._programs[name], steps) for name, steps in chosen.items()}
        return self._with(changed, compile_config)

    @in_turn
    def to_backend(self, partitioner: Partitioner | dict[str, Partitioner]) -> EdgeProgramManager:
        chosen = _for_each_method(partitioner, self._programs)
        return self._with(lower_partitions(self._programs, chosen))

    @in_turn
    def to_executorch(
        self, config: ExecutorchBackendConfig | None = None
    ) -> ExecutorchProgramManager:
        config = config_or_default(config, ExecutorchBackendConfig, "config")
        programs = {name: run_passes(p, config.passes) for name, p in self._programs.items()}
        store = named_data_of(programs.values())
        return ExecutorchProgramManager(programs, self._constant_methods, config, store)

    def _with(
        self, changed: dict[str, ExportedProgram], config: EdgeCompileConfig | None = None
    ) -> EdgeProgramManager:
        programs = self._programs | changed
        return EdgeProgramManager(programs, self._constant_methods, config or self.compile_config)


def to_edge(
    programs: Programs,
    constant_methods: dict[str, Any] | None = None,
    compile_config: EdgeCompileConfig | None = None,
    generate_etrecord: bool = False,
) -> EdgeProgramManager:
    """Decompose exported programs to functional Core ATen."""
    return to_edge_transform_and_lower(
        programs, None, None, constant_methods, compile_config, generate_etrecord
    )


@in_turn
def to_edge_transform_and_lower(
    programs: Programs,
    transform_passes: Passes | dict[str, Passes] | None = None,
    partitioner: Sequence[Partitioner] | dict[str, Sequence[Partitioner]] | None = None,
    constant_methods: dict[str, Any] | None = None,
    compile_config: EdgeCompileConfig | None = None,
    generate_etrecord: bool = False,
) -> EdgeProgramManager:
    """`to_edge`, `transform` and `to_backend`, keeping whole the operators that backends want."""
    if generate_etrecord:
        raise UnsupportedError("generate_etrecord cannot be honoured: there are no ETRecords.")
    config = config_or_default(compile_config, EdgeCompileConfig, "compile_config")
    methods = by_method(programs)
    partitioners = {
        name: [chosen]
        if isinstance(chosen, Partitioner)
        else list_of(chosen, Partitioner, "partitioner", "a Partitioner")
        for name, chosen in _for_each_method(partitioner or [], methods).items()
    }
    kept: dict[str, set[OpOverload]] = {}
    for name, program in methods.items():
        coverage = attached_coverage(program)
        for each in partitioners.get(name, []):
            program = each.transform_for_pre_decomposition(program)
        if coverage:
            coverage.attach(program)
        wanted = (_kept_whole(each, program) for each in partitioners.get(name, []))
        kept[name] = set().union(*wanted) - set(config.preserve_ops)
        methods[name] = to_covered_edge(program, [*config.preserve_ops, *kept[name]])

    unchecked = replace(config, _check_ir_validity=False)
    manager = EdgeProgramManager(methods, constant_methods, unchecked)
    if transform_passes:
        manager = manager.transform(transform_passes)
    manager = _partition_in_turn(manager, partitioners)

    # What was kept whole for a backend that then left it is decomposed, and offered again.
    leftovers = {
        name: to_covered_edge(program, config.preserve_ops)
        for name, program in manager._programs.items()
        if any(node.target in kept[name] for node in program.graph.nodes)
    }
    again = {name: partitioners[name] for name in leftovers}
    return _partition_in_turn(manager._with(leftovers), again)._with({}, config)


def _kept_whole(partitioner: Partitioner, program: ExportedProgram) -> set[OpOverload]:
    operators, accepts = partitioner.ops_to_not_decompose(program)
    nodes = [node for node in program.graph.nodes if node.target in operators]
    return set(operators) - {node.target for node in nodes if accepts and not accepts(node)}


def _partition_in_turn(
    manager: EdgeProgramManager, partitioners: dict[str, list[Partitioner]]
) -> EdgeProgramManager:
    for turn in range(max(map(len, partitioners.values()), default=0)):
        chosen = {name: each[turn] for name, each in partitioners.items() if turn < len(each)}
        manager = manager.to_backend(chosen)
    return manager


def _for_each_method(option: Any, methods: Collection[str]) -> dict[str, Any]:
    if not isinstance(option, dict):
        return dict.fromkeys(methods, option)
    if unknown := sorted(option.keys() - set(methods)):
        raise ExportError(f"There are no methods {unknown}, only {sorted(methods)}.")
    return option
