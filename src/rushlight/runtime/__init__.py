"""Loads programs and runs them. It never imports PyTorch."""

from typing import TYPE_CHECKING

from rushlight.lazy import lazy_names
from rushlight.runtime.callbacks import register_backend, register_operator
from rushlight.runtime.method import Method
from rushlight.runtime.model import Model, load
from rushlight.runtime.program import Program

if TYPE_CHECKING:
    from rushlight.runtime.memory import MemoryManager, parse_tensor
    from rushlight.runtime.method_meta import MethodMeta, TensorInfo
    from rushlight.runtime.staged import Runtime, Verification
    from rushlight.runtime.tensor import Tensor, TensorShapeDynamism, make_tensor

__all__ = [
    "MemoryManager",
    "Method",
    "MethodMeta",
    "Model",
    "Program",
    "Runtime",
    "Tensor",
    "TensorInfo",
    "TensorShapeDynamism",
    "Verification",
    "load",
    "make_tensor",
    "parse_tensor",
    "register_backend",
    "register_operator",
]
# A warm start needs none of these.
__getattr__ = lazy_names(
    __name__,
    dict.fromkeys(["MemoryManager", "parse_tensor"], "memory")
    | dict.fromkeys(["MethodMeta", "TensorInfo"], "method_meta")
    | dict.fromkeys(["Runtime", "Verification"], "staged")
    | dict.fromkeys(["Tensor", "TensorShapeDynamism", "make_tensor"], "tensor"),
)
