"""Chat templates. They come with a model, so they run in Jinja's sandbox, and within limits."""

import json
import resource
import sys
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from rushlight.errors import FormatError, InputError

_MOST_STEPS = 1_000_000
_MOST_BYTES = 256 << 20
_LARGEST_PRODUCT = 1 << 20  # items of a repeated string or list, or bits of a number


class ChatTemplate:
    """Gives templates what transformers gives them."""

    def __init__(self, source: str) -> None:
        environment = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,  # Folding constants would run part of the template with no limits.
            extensions=[_Generation, jinja2.ext.loopcontrols],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError, MemoryError) as error:
            raise FormatError(f"the model's chat template is damaged: {error}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            with _limited():
                return self._template.render(variables)
        except InputError:
            raise
        except SecurityError as error:
            raise FormatError(f"the sandbox stopped the model's chat template: {error}") from None
        except Exception as error:
            raise InputError(
                f"the chat template failed on these messages: {type(error).__name__}: {error}"
            ) from error


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if _result_size(operator, left, right) > _LARGEST_PRODUCT:
            raise SecurityError(f"the result of a {operator} is too large")
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reads {attribute!r} of a {type(obj).__name__}")


def _result_size(operator: str, left: Any, right: Any) -> int:
    match left, right:
        case int(), int():
            bits = left.bit_length()
            return bits * right if operator == "**" else bits + right.bit_length()
        case (Sized() as items, int(count)) | (int(count), Sized() as items):
            return len(items) * count
    return 0


@contextmanager
def _limited() -> Iterator[None]:
    """Watch each line of a template as a debugger would, since Jinja has no hook in its loops."""
    steps, ceiling = 0, _peak_bytes() + _MOST_BYTES

    def watch(frame: Any, event: str, argument: Any) -> Any:
        nonlocal steps
        if frame.f_code.co_filename != "<template>":
            return None
        if (steps := steps + 1) > _MOST_STEPS:
            raise SecurityError(f"it ran for more than {_MOST_STEPS:,} steps")
        if _peak_bytes() > ceiling:
            raise SecurityError(f"it took more than {_MOST_BYTES >> 20} MB")
        return watch

    previous = sys.gettrace()
    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(previous)


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(["name:endgeneration"], drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")
