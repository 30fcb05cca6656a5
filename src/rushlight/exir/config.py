"""The options of each stage, with ExecuTorch's names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch._ops import OperatorBase, OpOverload
from torch.fx import GraphModule, Node

from rushlight.errors import ExportError, UnsupportedError
from rushlight.formats.checks import list_of, require_type

Pass = Callable[[GraphModule], Any]

DEFAULT_EXTERNAL_TAG = "_default_external_constant"


@dataclass
class EdgeCompileConfig:
    _check_ir_validity: bool = True
    # Either value gives the same graph: it never holds dim-order operators.
    _skip_dim_order: bool = False
    _core_aten_ops_exception_list: list[OpOverload] = field(default_factory=list)
    preserve_ops: list[OpOverload] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("_core_aten_ops_exception_list", "preserve_ops"):
            wanted = "an overload, such as aten.linear.default"
            setattr(self, name, list_of(getattr(self, name) or [], OperatorBase, name, wanted))


@dataclass
class MemoryPlanningPass:
    memory_planning_algo: Any = None
    alloc_graph_input: bool = True
    alloc_graph_output: bool = True
    alloc_mutable_buffers: bool = True
    share_mutable_buffers: bool = False
    alignment: int = 16

    def __post_init__(self) -> None:
        _refuse_changed(self, "memory_planning_algo", "alloc_mutable_buffers")
        _require_powers_of_two(self, "alignment")


@dataclass
class ExecutorchBackendConfig:
    passes: Sequence[Pass] = ()
    memory_planning_pass: MemoryPlanningPass | dict[str, MemoryPlanningPass] = field(
        default_factory=MemoryPlanningPass
    )
    emit_stacktrace: bool = False
    extract_delegate_segments: bool = True
    segment_alignment: int = 128
    constant_tensor_alignment: int | None = None
    delegate_alignment: int | None = None
    remove_view_copy: bool = True
    external_constants: bool | Callable[[Node], str | None] = False
    external_mutable_weights: bool = False
    # Either value gives the same file: names are always written.
    emit_mutable_buffer_names: bool = False

    # Known so that they can be refused by name.
    to_out_var_pass: Any = None
    sym_shape_eval_pass: Any = None
    propagate_device_config: Any = None
    dynamic_memory_planning_mode: Any = None
    do_quant_fusion_and_const_prop: bool = False
    run_reinplace_pass: bool = False
    reinplace_extra_ops: Any = None
    enable_non_cpu_memory_planning: bool = True

    def __post_init__(self) -> None:
        _refuse_changed(
            self,
            "to_out_var_pass",
            "sym_shape_eval_pass",
            "propagate_device_config",
            "dynamic_memory_planning_mode",
            "do_quant_fusion_and_const_prop",
            "run_reinplace_pass",
            "reinplace_extra_ops",
            "enable_non_cpu_memory_planning",
        )
        _require_powers_of_two(
            self, "segment_alignment", "constant_tensor_alignment", "delegate_alignment"
        )

    def planning_for(self, method: str) -> MemoryPlanningPass:
        planning = self.memory_planning_pass
        if isinstance(planning, dict):
            planning = planning.get(method, MemoryPlanningPass())
        if not isinstance(planning, MemoryPlanningPass):
            raise UnsupportedError(
                "memory_planning_pass must be rushlight.exir's MemoryPlanningPass, "
                f"not {type(planning).__module__}.{type(planning).__name__}."
            )
        return planning


def config_or_default[Config](config: Config | None, kind: type[Config], name: str) -> Config:
    require_type(config, kind | None, name, f"an {kind.__name__}")
    return config or kind()


def _refuse_changed(config: object, *names: str) -> None:
    if changed := [name for name in names if getattr(config, name) != getattr(type(config), name)]:
        raise UnsupportedError(
            f"{type(config).__name__} cannot honour {', '.join(changed)}. Leave it out."
        )


def _require_powers_of_two(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require_type(value, int | None, name, "an integer")
        if value is not None and (value < 1 or value.bit_count() != 1):
            raise ExportError(f"{name} must be a power of two, not {value}.")
