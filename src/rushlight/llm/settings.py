"""What a language model's file says about itself, beside its tokenizer."""

import dataclasses
from collections.abc import Mapping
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
    other_templates: dict[str, str] = field(default_factory=dict)
    """Those with a name other than "default", such as "tool_use"."""
    float32_cache: bool = False
    """Whether the cache is known to be float32 throughout."""

    @property
    def templates(self) -> dict[str, str]:
        default = {} if self.chat_template is None else {"default": self.chat_template}
        return default | self.other_templates

    def with_templates(self, templates: Mapping[str, str]) -> Self:
        sources = {k: v.removeprefix("\N{BYTE ORDER MARK}") for k, v in templates.items()}
        default = sources.pop("default", None) or None
        return dataclasses.replace(self, chat_template=default, other_templates=sources)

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
                others = stored.get("other_templates", {})
                if not (_holds_texts(special) and _holds_texts(others)):
                    raise FormatError("the model's special tokens or templates are damaged")
                try:
                    defaults = Sampling(**sampling)
                except (InputError, TypeError) as error:
                    raise FormatError(f"the model's sampling is damaged: {error}") from None
                float32_cache = stored.get("float32_cache") is True
                return cls(context, stops, template, special, defaults, others, float32_cache)
        raise FormatError(f"the model's property {SETTINGS!r} is damaged")


def _holds_texts(stored: Any) -> bool:
    return isinstance(stored, dict) and all(isinstance(each, str) for each in stored.values())
