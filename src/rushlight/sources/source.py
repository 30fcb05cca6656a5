"""A model with everything that its export needs."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from rushlight.exir import tracing
from rushlight.exir.emit.program import by_method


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
        if not isinstance(self.model, torch.nn.Module):
            return by_method(self.model)
        return by_method(tracing.capture(self.model, self.args, self.kwargs, self.dynamic_shapes))
