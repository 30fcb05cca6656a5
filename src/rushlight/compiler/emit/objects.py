"""LLVM's part: a module in, an object file out."""

import llvmlite.binding as llvm
from llvmlite import ir

from rushlight.compiler.emit import coff
from rushlight.compiler.target import Target


def new_module(target: Target) -> ir.Module:
    module = ir.Module()
    module.triple = target.triple
    return module


def object_code(module: ir.Module, target: Target) -> bytes:
    if target.triple == coff.LIBRARY_TRIPLE:
        coff.complete(module)
    machine, parsed = _prepared(str(module), target)
    return machine.emit_object(parsed)


def assembly(module: str, target: Target) -> str:
    machine, parsed = _prepared(module, target)
    return machine.emit_assembly(parsed)


def _prepared(module: str, target: Target) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=",".join([*(f"+{name}" for name in target.features), *target.llvm_options]),
        opt=2,
        reloc="static" if target.bare_metal or target.architecture == "wasm32" else "pic",
        codemodel="small",
        abiname=target.abi,
    )
    parsed = llvm.parse_assembly(module, llvm.create_context())
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    # The kernels arrive vectorised and hoisted, so variables into registers is all they need.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine, parsed
