"""What a language model's file says about itself, beside its tokenizer."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

from rushlight.errors import FormatError, InputError
from rushlight.llm.sampling import Sampling

SETTINGS, TOKENIZER = "language_model", "tokenizer"
"""The names of the file's properties."""


@dataclass(frozen=True)
class Settings:
    context: int
    stop_tokens: list[int] = field(default_factory=list)
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """What templates call `bos_token`, `eos_token` and so on."""
    sampling: Sampling = field(default_factory=Sampling)

    def to_property(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_property(cls, stored: Any) -> Self:
        """Checked, since anyone may have written it."""
        match stored:
            case {
                "context": int(context),
                "stop_tokens": list(stops),
                "chat_template": str() | None as template,
                "special_tokens": dict(special),
                "sampling": dict(sampling),
            } if context > 0 and all(type(token) is int for token in stops):
                try:
                    return cls(context, stops, template, special, Sampling(**sampling))
                except (InputError, TypeError) as error:
                    raise FormatError(f"the model's sampling is damaged: {error}") from None
        raise FormatError(f"the model's property {SETTINGS!r} is damaged")
