"""A model with everything that its export needs."""

from dataclasses import dataclass, field
from typing import Any

from torch.export import ExportedProgram

from rushlight.exir import tracing


@dataclass(frozen=True)
class Source:
    """The arguments of `rushlight.export`."""

    model: Any
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    dynamic_shapes: Any = None
    properties: dict[str, Any] = field(default_factory=dict)

    def methods(self) -> dict[str, ExportedProgram]:
        """Traced, if the model is a module."""
        return tracing.methods_of(self.model, self.args, self.kwargs, self.dynamic_shapes)
