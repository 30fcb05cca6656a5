"""Language models: export them from transformers, and run them without PyTorch."""

from typing import TYPE_CHECKING

from rushlight.lazy import lazy_names
from rushlight.llm.loading import load
from rushlight.llm.reply import Reply
from rushlight.llm.session import Session

if TYPE_CHECKING:
    from rushlight.llm.exporting import export

__all__ = ["Reply", "Session", "export", "load"]
__getattr__ = lazy_names(__name__, {"export": "exporting"})
