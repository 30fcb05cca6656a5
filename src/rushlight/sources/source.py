"""A model with everything that its export needs."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Source:
    """The arguments of `rushlight.export`."""

    model: Any
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    dynamic_shapes: Any = None
    properties: dict[str, Any] = field(default_factory=dict)
