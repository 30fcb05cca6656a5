"""The code that all models share under Python: the thread pool and the bridge."""

from rushlight.compiler.emit.bridge import add_bridge
from rushlight.compiler.emit.interpreter import add_interpreter_calls
from rushlight.compiler.emit.objects import new_module, object_code
from rushlight.compiler.emit.pool import add_pool
from rushlight.compiler.target import Target


def compile_support(target: Target) -> bytes:
    module = new_module(target)
    add_pool(module, target)
    add_bridge(module, target)
    add_interpreter_calls(module, target)
    return object_code(module, target)
