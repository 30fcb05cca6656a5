"""Language models: export them from transformers, and run them without PyTorch."""

from typing import TYPE_CHECKING

from rushlight.lazy import lazy_names

if TYPE_CHECKING:
    from rushlight.llm.exporting import export
    from rushlight.llm.loading import load
    from rushlight.llm.reply import Reply
    from rushlight.llm.session import Session

__all__ = ["Reply", "Session", "export", "load"]
# The process that runs templates imports this package, and should not wait for NumPy.
_MODULES = {"Reply": "reply", "Session": "session", "export": "exporting", "load": "loading"}
__getattr__ = lazy_names(__name__, _MODULES)
