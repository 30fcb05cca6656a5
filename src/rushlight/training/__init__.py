"""Training on the device. Only `export` needs PyTorch."""

from typing import TYPE_CHECKING

from rushlight.lazy import lazy_names
from rushlight.training.module import TrainingModule, load
from rushlight.training.optimizers import SGD, AdamW

if TYPE_CHECKING:
    from rushlight.training.capture import export

__all__ = ["SGD", "AdamW", "TrainingModule", "export", "load"]
__getattr__ = lazy_names(__name__, {"export": "capture"})
