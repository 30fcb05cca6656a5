"""Loads programs and runs them. It never imports PyTorch."""

from rushlight.runtime.callbacks import register_backend, register_operator
from rushlight.runtime.memory import MemoryManager, parse_tensor
from rushlight.runtime.method import Method
from rushlight.runtime.method_meta import MethodMeta, TensorInfo
from rushlight.runtime.model import Model, load
from rushlight.runtime.program import Program, Runtime, Verification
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
