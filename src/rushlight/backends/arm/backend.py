"""Compiles a partition for Ethos-U."""

import shlex

from torch.export import ExportedProgram

from rushlight.backends.arm.payload import write_payload
from rushlight.backends.arm.vela import EthosUCompileSpec, compile_model
from rushlight.backends.tflite import counting, host
from rushlight.backends.tflite.converter import EdgeProgramToIRConverter
from rushlight.errors import UnsupportedError
from rushlight.exir.backend import BackendDetails, CompileSpec, PreprocessResult

# The runtime copies tensors as they are, so any transposes belong in the graph.
CONVERTER = EdgeProgramToIRConverter(channels_last=False)


def compile_specs_of(spec: EthosUCompileSpec, host_graph: bool = True) -> list[CompileSpec]:
    return [
        CompileSpec("target", spec.target.encode()),
        CompileSpec("compile_flags", shlex.join(spec.compiler_flags).encode()),
        *([] if host_graph else [CompileSpec(host.OMITTED, b"")]),
    ]


class EthosUBackend(BackendDetails):
    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        given = host.by_key(compile_specs)
        spec = EthosUCompileSpec(given.get("target", b"").decode())
        flags = shlex.split(given.get("compile_flags", b"").decode()) or spec.compiler_flags
        model = CONVERTER.convert_program(edge_program).model
        arrays, estimates, rejections = compile_model(model, tuple(flags))
        if rejections:
            listed = "; ".join(f"{node} ({reason})" for node, reason in rejections.items())
            raise UnsupportedError(f"{spec.target} cannot run {listed}")
        return PreprocessResult(
            write_payload(arrays),
            compile_specs=[] if host.OMITTED in given else [CompileSpec(host.GRAPH, model)],
            partition=counting.described(edge_program, spec.target, estimates),
        )
