"""A model with everything that its export needs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rushlight.exir.capturing import Captured, capture


@dataclass(frozen=True)
class Source:
    """The arguments of `rushlight.export`."""

    model: Any
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    dynamic_shapes: Any = None
    properties: dict[str, Any] = field(default_factory=dict)

    def captured(self, progress: Callable[[str], None] = lambda stage: None) -> Captured:
        """Traced, if the model is a module."""
        return capture(self.model, self.args, self.kwargs, self.dynamic_shapes, progress)
