"""Training on the device. Only `export` needs PyTorch."""

from typing import TYPE_CHECKING, Any

from rushlight.api import require_torch
from rushlight.training.module import TrainingModule, load
from rushlight.training.optimizers import SGD, AdamW

if TYPE_CHECKING:
    from rushlight.training.capture import export

__all__ = ["SGD", "AdamW", "TrainingModule", "export", "load"]


def __getattr__(name: str) -> Any:
    if name == "export":
        require_torch()
        from rushlight.training.capture import export

        return export
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
