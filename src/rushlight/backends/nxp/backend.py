"""Writes a partition's Neutron payload."""

from torch.export import ExportedProgram

from rushlight.backends.nxp import vendor
from rushlight.backends.nxp.payload import HEADER_KEY, HEADERS, graph_as_body, write_header
from rushlight.backends.tflite import counting, host
from rushlight.backends.tflite.converter import EdgeProgramToIRConverter
from rushlight.backends.tflite.file import aligned
from rushlight.errors import UnsupportedError
from rushlight.exir.backend import BackendDetails, CompileSpec, PreprocessResult

DEFAULT_TARGET = "imxrt700"
MISSING = "NXP's converter (eiq-neutron-sdk) is not installed"


def settings_of(compile_specs: list[CompileSpec]) -> tuple[str, str]:
    """The target, and the form of the header."""
    given = host.by_key(compile_specs)
    target = given.get("target", DEFAULT_TARGET.encode()).decode()
    form = given.get(HEADER_KEY, HEADERS[0].encode()).decode()
    if form not in HEADERS:
        raise UnsupportedError(f"There is no Neutron header {form!r}. Choose one of {HEADERS}.")
    if target != DEFAULT_TARGET and not vendor.installed_package():
        raise UnsupportedError(
            f"The Neutron target {target!r} is unknown. Use {DEFAULT_TARGET!r}, or install NXP's "
            "converter (eiq-neutron-sdk), which knows the others."
        )
    return target, form


def _converted(program: ExportedProgram) -> tuple[bytes, bytes, bytes]:
    """The TFLite file, and the flags of its inputs and of its outputs."""
    model, layouts = EdgeProgramToIRConverter().convert_program(program)
    inputs, outputs = (bytes(each.value for each in side.values()) for side in layouts.values())
    return model, inputs, outputs


class NeutronBackend(BackendDetails):
    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        target, form = settings_of(compile_specs)
        if not (package := vendor.installed_package()):
            raise UnsupportedError(f"{MISSING}. Install it, or lower to NeutronTFLiteBackend.")
        model, inputs, outputs = _converted(edge_program)
        ports, parts = vendor.parts_of(vendor.convert(model, package, target))
        for_host = [CompileSpec(host.GRAPH, model), CompileSpec(host.LAYOUTS, inputs + outputs)]
        return PreprocessResult(
            write_header(form, inputs, outputs, ports) + b"".join(map(aligned, parts)),
            compile_specs=[] if host.OMITTED in host.by_key(compile_specs) else for_host,
            partition=counting.described(edge_program, target, {}),
        )


class NeutronTFLiteBackend(BackendDetails):
    """The same header before the TFLite graph. No board has this id, so none can misread it."""

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        target, form = settings_of(compile_specs)
        model, inputs, outputs = _converted(edge_program)
        note = f"{MISSING}, so the file holds TFLite graphs: it runs here, and not on a board."
        return PreprocessResult(
            write_header(form, inputs, outputs) + graph_as_body(model),
            partition=counting.described(edge_program, target, {}, note),
        )
