"""Finding which control tokens of a prompt are the template's own.

The template runs a second time, with stand-ins for the caller's characters that could be part of a
control token. Wherever the text goes they go too, so a token that is still spelled out was written
by the template. Whatever inspects a text sees through the stand-ins, so both runs take one path.
"""

import functools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jinja2 import nodes

from rushlight.errors import InputError
from rushlight.llm.templates.environment import Environment
from rushlight.llm.templates.mask import Mask


def masked_prompt(
    source: str,
    variables: Mapping[str, Any],
    prompt: str,
    special: frozenset[str],
    markup: frozenset[str],
) -> str:
    """`prompt`, with other characters in each control token that the template did not write."""
    mask = Mask(special | markup, taken=f"{source}{variables}{prompt}")
    hidden = {
        name: value if name.endswith("_token") else mask.hide(value)
        for name, value in variables.items()
    }
    for place, message in enumerate(variables["messages"]):
        if message.get("role") == "assistant":  # A reply holds the model's own markup.
            hidden["messages"][place] = mask.hide(message, but=markup)
    if hidden == variables:
        return prompt
    with suppress(LookupError, TypeError, ValueError):
        masked = _environment().render(source, hidden, mask)
        if mask.reveal(masked) == prompt:
            return masked
        if mask.tokens_in(masked) == mask.tokens_in(prompt):
            return prompt
    raise InputError(
        "the chat template mixes its own special tokens with those that these messages spell out; "
        "remove them, or if they are trusted, give parse_special=True or --parse-special"
    )


class _SeeingThrough(Environment):
    """Comparisons, tests, lookups and the methods and filters of texts act as on the true text."""

    _mask: Mask

    def __init__(self) -> None:
        super().__init__()
        self.optimized = False  # A folded constant would keep the first mask's stand-ins.
        self.tests = {name: self._test(test) for name, test in self.tests.items()}
        self.filters = {name: self._filter(name, each) for name, each in self.filters.items()}
        self.filters["reveal"] = lambda value: self._mask.reveal(value)
        self._compiled = functools.lru_cache(8)(self._compile_revealing)

    def render(self, source: str, variables: Mapping[str, Any], mask: Mask) -> str:
        self._mask = mask
        return self._compiled(source).render(variables)

    def _compile_revealing(self, source: str) -> Any:
        tree: Any = self.parse(source)
        for operand in list(tree.find_all((nodes.Compare, nodes.Operand))):
            operand.expr = nodes.Filter(operand.expr, "reveal", [], [], None, None)
        return self.from_string(tree.set_lineno(1).set_environment(self))

    def getitem(self, obj: Any, argument: Any) -> Any:
        return super().getitem(obj, self._key(obj, argument))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        call, subject = super().call, getattr(function, "__self__", None)
        if isinstance(subject, dict) and function.__name__ == "get" and args:
            args = self._key(subject, args[0]), *args[1:]
        if not isinstance(subject, str):
            return call(context, function, *args, **kwargs)

        def method(text: str, *rest: Any) -> Any:
            return call(context, getattr(text, function.__name__), *rest, **kwargs)

        return self._mask.apply(method, subject, *args)

    def _key(self, container: Any, key: Any) -> Any:
        """The key as this container spells it."""
        if not isinstance(container, dict) or not isinstance(key, str) or key in container:
            return key
        reveal = self._mask.reveal
        return next((each for each in container if reveal(each) == reveal(key)), key)

    def _test(self, test: Any) -> Any:
        @functools.wraps(test)
        def revealing(*args: Any, **kwargs: Any) -> Any:
            asks_only_the_type = len(args) == 1 and not isinstance(args[0], str)
            return test(*(args if asks_only_the_type else self._mask.reveal(args)), **kwargs)

        return revealing

    def _filter(self, name: str, function: Any) -> Any:
        first = int(hasattr(function, "jinja_pass_arg"))  # Jinja gives some filters a context.

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            bound = functools.partial(function, *args[:first], **kwargs)
            if name == "tojson" or isinstance(args[first], str):
                return self._mask.apply(bound, *args[first:])
            return bound(*args[first:])

        return checked


_environment = functools.cache(_SeeingThrough)
