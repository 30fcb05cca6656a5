"""Code that asks whether the processor has the instructions that the kernels use."""

from functools import reduce
from operator import and_

from rushlight.compiler.dtypes import BOOL, INT32, INT64, UINT8
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer, Variable, constant_bytes, stack_array
from rushlight.compiler.emit.language.values import Value
from rushlight.compiler.host import CPUID, HWCAP, SYSCTL
from rushlight.compiler.target import Target

_OSXSAVE = (1, 0, 2, 27)
# cpuid(leaf, subleaf, registers), as machine code: LLVM has no intrinsic for it, and llvmlite
# cannot assemble for another processor.
_FROM_SYSTEM_V = bytes.fromhex("89f8 89f1 4989d0")  # the arguments go to eax, ecx and r8
_FROM_WINDOWS = bytes.fromhex("89c8 89d1")
_CPUID_CODE = bytes.fromhex("4989d9 0fa2 418900 41895804 41894808 4189500c 4c89cb c3")


def can_run(function: Function, kernels: Target) -> Value:
    """A browser refuses a module that it cannot run, and firmware knows its processor."""
    wanted = [name for name in kernels.features if name not in function.target.features]
    answers = [function.constant(True, BOOL)]
    if wanted and kernels.architecture == "x86_64":
        answers += _ask_cpuid(function, wanted)
    elif "apple" in kernels.triple:
        answers += [_ask_sysctl(function, SYSCTL[name]) for name in wanted]
    elif "linux" in kernels.triple:
        for entry, bit in (HWCAP[kernels.architecture][name] for name in wanted):
            answers.append(_has(function.call("getauxval", entry, returns=INT64), 1 << bit))
    return reduce(and_, answers)


def _has(bits: Value, mask: int) -> Value:
    return (bits & mask).eq(mask)


def _ask_cpuid(function: Function, features: list[str]) -> list[Value]:
    target = function.target
    section = "__TEXT,__text,regular,pure_instructions" if "apple" in target.triple else ".text"
    start = _FROM_WINDOWS if target.is_windows else _FROM_SYSTEM_V
    code = _bytes(function, start + _CPUID_CODE, section)
    registers = stack_array(function, INT32, 4)

    def ask(leaf: int, subleaf: int, register: int) -> Value:
        function.call(code.address(), leaf, subleaf, registers)
        return registers[register].astype(INT64)

    def reports(leaf: int, subleaf: int, register: int, bit: int) -> Value:
        return _has(ask(leaf, subleaf, register), 1 << bit)

    # The system must also save the wider registers.
    are_saved = Variable(function.constant(False, BOOL))
    with function.when(reports(*_OSXSAVE)):
        saved = function.call("llvm.x86.xgetbv", function.constant(0, INT32), returns=INT64)
        are_saved.set(_has(saved, 0xE6 if "avx512f" in features else 0x6))
    return [ask(0, 0, 0) >= 7, are_saved.get(), *(reports(*CPUID[name]) for name in features)]


def _ask_sysctl(function: Function, name: str) -> Value:
    answer, size = stack_array(function, INT32, 1), stack_array(function, INT64, 1)
    answer[0], size[0] = 0, 4
    key = _bytes(function, name.encode() + b"\0")
    function.call("sysctlbyname", key, answer, size, 0, 0, returns=INT32)
    return answer[0].ne(0)


def _bytes(function: Function, contents: bytes, section: str = "") -> Pointer:
    return Pointer(function, constant_bytes(function.module, "bytes", contents, section), UINT8)
