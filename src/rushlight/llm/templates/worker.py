"""The process that runs templates.

One call of a method or a filter can take any time and memory, so the limits are the system's.
Requests are pickles. Answers are lines of JSON, since this process runs an untrusted template.
"""

import functools
import json
import pickle
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import SecurityError

from rushlight.errors import Error, FormatError, InputError
from rushlight.llm.templates.environment import Environment
from rushlight.llm.templates.masking import masked_prompt
from rushlight.llm.templates.request import STOPPED, Request

_LONGEST_MESSAGE = 2000


def serve() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process.
    with suppress(EOFError):
        while True:
            print(json.dumps(_answer(pickle.load(sys.stdin.buffer))), flush=True)


def _answer(request: Request) -> dict[str, Any]:
    try:
        with _limited(request):
            return _rendered(request)
    except Exception as error:
        refusal = _refusal(error, request)
        return {"error": type(refusal).__name__, "message": str(refusal)[:_LONGEST_MESSAGE]}


def _rendered(request: Request) -> dict[str, Any]:
    variables = {"strftime_now": lambda format: request.now.strftime(format), **request.variables}
    prompt = masked = _compiled(request.source).render(variables)
    if len(prompt) > request.most_characters:
        return {"length": len(prompt)}
    if request.special or request.markup:
        masked = masked_prompt(request.source, variables, prompt, request.special, request.markup)
    return {"prompt": prompt, "masked": masked}


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    try:
        return Environment().from_string(source)
    except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
        raise FormatError(f"the model's chat template is damaged: {error}") from None


def _refusal(error: Exception, request: Request) -> Error:
    match error:
        case Error():
            return error
        case MemoryError():
            megabytes = request.most_bytes >> 20
            return FormatError(f"{STOPPED}: its data is too large, at more than {megabytes} MB")
        case SecurityError():
            return FormatError(f"{STOPPED}: {error}")
    cause = f"{type(error).__name__}: {error}"
    return InputError(f"the chat template failed on these messages: {cause}")


@contextmanager
def _limited(request: Request) -> Iterator[None]:
    before = soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        ceiling = pages * resource.getpagesize() + request.most_bytes
        if soft == resource.RLIM_INFINITY or ceiling < soft:
            resource.setrlimit(resource.RLIMIT_AS, (ceiling, hard))
    signal.setitimer(signal.ITIMER_PROF, request.most_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


if __name__ == "__main__":
    serve()
