"""Language models: export them from transformers, and run them without PyTorch."""

from typing import TYPE_CHECKING, Any

from rushlight.api import require_torch
from rushlight.llm.loading import load
from rushlight.llm.reply import Reply
from rushlight.llm.session import Session

if TYPE_CHECKING:
    from rushlight.llm.exporting import export

__all__ = ["Reply", "Session", "export", "load"]


def __getattr__(name: str) -> Any:
    if name == "export":
        require_torch()
        from rushlight.llm.exporting import export

        return export
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
