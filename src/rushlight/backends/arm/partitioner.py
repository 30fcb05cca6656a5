"""What Ethos-U takes is whatever Vela accepts, so its limits are not listed here."""

from collections.abc import Collection

from rushlight.backends.arm.backend import CONVERTER, EthosUBackend, compile_specs_of
from rushlight.backends.arm.vela import EthosUCompileSpec, compile_model
from rushlight.backends.partitioning import need
from rushlight.backends.tflite.graph import Operator
from rushlight.backends.tflite.partitioner import NpuPartitioner
from rushlight.backends.tflite.quantizer import NpuQuantizer
from rushlight.exir.backend import DelegationSpec


class EthosUQuantizer(NpuQuantizer):
    """`compile_spec` is taken as in ExecuTorch. Every Ethos-U is quantized for in the same way."""

    def __init__(
        self,
        compile_spec: EthosUCompileSpec | None = None,
        keep_float: Collection[str] = (),
        for_training: bool = False,
    ) -> None:
        super().__init__(keep_float, for_training)


class EthosUPartitioner(NpuPartitioner):
    """Without `host_graph` the file is smaller, and runs only on the board."""

    converter = CONVERTER

    def __init__(
        self,
        compile_spec: EthosUCompileSpec | str,
        *,
        allow_fallback: bool = True,
        host_graph: bool = True,
    ) -> None:
        spec = EthosUCompileSpec(compile_spec) if isinstance(compile_spec, str) else compile_spec
        delegation = DelegationSpec(EthosUBackend.__name__, compile_specs_of(spec, host_graph))
        super().__init__(spec.target, delegation, allow_fallback)
        self._flags = spec.compiler_flags

    def quantizer(self) -> EthosUQuantizer:
        return EthosUQuantizer()

    def check(self, written: Operator) -> None:
        # Vela accepts these, and then fails without saying where.
        if written.code.startswith("RESIZE") and "u85" not in self.target:
            need(written.output.shape[0] == 1, "Vela: resizing needs a batch of 1")

    def rejections(self, model: bytes) -> dict[str, str]:
        return compile_model(model, self._flags).rejections
