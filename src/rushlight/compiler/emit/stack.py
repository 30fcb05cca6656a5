"""How much stack a module's code takes on a microcontroller, read from its assembly."""

import re
from functools import cache

from llvmlite import ir

from rushlight.compiler.emit.objects import assembly
from rushlight.compiler.target import Target

# Allowances for functions that the firmware's own libraries bring.
_HELPER_BYTES, _MATHS_BYTES = 96, 1024
_HELPERS = ("__", "mem")

_FUNCTION = re.compile(r'(?m)^\s*\.type\s+"?([^\s"]+)"?,[%@]function')
_CALL = re.compile(r'(?m)^\s*(?:bl?(?:\.w)?|call|tail)\s+(?:t0, )?"?([^\s".][^\s"]*)')


def stack_bytes(module: ir.Module, target: Target, known: dict[str, int] | None = None) -> int:
    """The most that any call into the module takes. `known` gives that of functions outside it."""
    # Code that may be unwound describes its frames.
    text = assembly(re.sub(r"(?m)^(define .*) nounwind", r"\1", str(module)), target)
    _, *parts = _FUNCTION.split(text)
    bodies = dict(zip(parts[::2], parts[1::2], strict=True))

    @cache
    def depth(name: str) -> int:
        if name in bodies:
            return _frame(bodies[name]) + max(map(depth, _CALL.findall(bodies[name])), default=0)
        return (known or {}).get(name, _HELPER_BYTES if name.startswith(_HELPERS) else _MATHS_BYTES)

    return max(map(depth, bodies), default=0)


def _frame(body: str) -> int:
    """Arm lists each addition to the frame, and RISC-V each new size."""
    added = [int(size) for size in re.findall(r"\.pad\s+#(\d+)", body)]
    for is_float, registers in re.findall(r"\.(v?)save\s+\{(.*)\}", body):
        added.append((8 if is_float else 4) * len(registers.split(",")))
    return max([sum(added), *map(int, re.findall(r"\.cfi_def_cfa_offset\s+(\d+)", body))])
