"""Functions among `tools` get the schemas that transformers gives them."""

import enum
import json
import random
import typing
from typing import Annotated, Any, Literal

import PIL.Image
import pytest
import torch
from language_models import scripted, tokenizer_of
from llm.chats import expected_tokens, session_of
from transformers.utils import get_json_schema

from rushlight.errors import InputError
from rushlight.llm.templates.tools import schema_of

HELLO = [{"role": "user", "content": "Hello"}]
Unit = enum.Enum("Unit", {"C": "celsius", "K": 0, "ALIAS": 0})
HINTS = [
    *(int, float, str, bool, None, Any, list, dict, tuple, Unit, PIL.Image.Image, torch.Tensor),
    *(list[int], dict[str, list[Unit]], tuple[int, str], typing.List, "int"),  # noqa: UP006
    *(str | int, str | None, list | tuple, list[int] | str | None, Annotated[int, "a"]),
    *(Literal["a", 1, None], Literal[True] | None, Any | int, Literal[1, "a"] | int),
]
TEXTS = ["Text.", "One:  two\n        three: four\n\n        five ", 'Pick (Choices: [" a", 1]) ']


def test_random_functions():
    draw = random.Random(0)
    for _ in range(300):

        def tool(a, b=1, *, c=None):
            pass

        tool.__annotations__ = {name: draw.choice(HINTS) for name in "abc"}
        tool.__annotations__ |= draw.choice([{}, {"return": draw.choice([*HINTS, set])}])
        lines = ["Does a thing.", draw.choice(["", "\nAnd more.\n"]), "Args:"]
        for name in draw.sample("abcd", 4):
            kind, gap = draw.choice(["", " (int)"]), draw.choice([" ", "", "\n        "])
            lines.append(f"    {name}{kind}:{gap}{draw.choice(TEXTS)}")
        endings = ["Returns:\n    It,\n    twice.", "\nRaises:\n    X: y", "Note: z", "Returns: r"]
        tool.__doc__ = "\n".join(lines + draw.sample(endings, draw.randrange(3)))
        assert json.dumps(schema_of(tool)) == json.dumps(get_json_schema(tool))


class Clock:
    def now(self) -> str:
        """The time."""


def test_functions_methods_and_schemas_mix():
    template = "{{ tools | tojson }}"
    tokenizer, tools = tokenizer_of(template), (Clock().now, Clock.now, {"name": "a"})
    expected = expected_tokens(tokenizer, HELLO, tools=tools)
    assert session_of(tokenizer, template).chat_tokens(HELLO, {"tools": tools}) == expected


def unhinted(a):
    """A tool."""


def undescribed(a: int):
    """A tool."""


def unwritable(a: set[int]):
    """A tool.

    Args:
        a: Some.
    """


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([lambda: 0], "no docstring"),
        ([unhinted], "unhinted: a has no type hint"),
        ([undescribed], "a is not under Args"),
        ([unwritable], r"no type for set\[int\]"),
        (["name"], "schema or a function"),
        ({"name": "a"}, "must be a list"),
    ],
)
def test_a_tool_that_cannot_be_described_is_named(tools, message):
    with pytest.raises(InputError, match=message):
        scripted().chat(HELLO, variables={"tools": tools})
