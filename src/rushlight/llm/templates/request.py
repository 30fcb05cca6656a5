"""What the worker is asked to render."""

from datetime import datetime
from typing import Any, NamedTuple

STOPPED = "the sandbox stopped the model's chat template"


class Request(NamedTuple):
    source: str
    variables: dict[str, Any]
    special: frozenset[str]
    """Tokens that only the template may write."""
    markup: frozenset[str]
    """Tokens that the assistant's messages may hold too, such as `<think>`."""
    now: datetime
    most_characters: int
    most_bytes: int
    most_seconds: float
