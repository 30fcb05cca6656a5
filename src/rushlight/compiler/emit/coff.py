"""What an object for a Windows library holds beyond its code."""

from llvmlite import ir

from rushlight.compiler.emit.language.memory import constant_bytes

# Objects for `msvc` need a symbol of Microsoft's (`_fltused`), and those for `gnu` hold directives
# that only MinGW's linkers know. These have neither, and the same calling convention.
LIBRARY_TRIPLE = "x86_64-unknown-windows-itanium"

# A stack grows by a page at a time, so a function with a larger frame first calls `__chkstk`, with
# its size in rax. MinGW has that under another name, so each object has a private one.
_STACK_PROBE = bytes.fromhex(
    "4989e2"  # mov r10, rsp
    "4989e3"  # mov r11, rsp
    "4929c3"  # sub r11, rax
    "4981ea00100000"  # next: sub r10, 4096
    "418402"  # test [r10], al
    "4d39da"  # cmp r10, r11
    "77f1"  # ja next
    "c3"  # ret
)


def complete(module: ir.Module) -> None:
    constant_bytes(module, "__chkstk", _STACK_PROBE, ".text")
    for function in module.functions:
        if not function.is_declaration:
            function.attributes.add("uwtable")  # Windows cannot walk a stack without the tables
