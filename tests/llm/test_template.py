"""Templates render as in transformers, inside the sandbox and its limits."""

import dataclasses
import enum
import json
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydantic
import pytest
import transformers
from language_models import model_of, scripted, tokenizer_of
from llm.chats import AGENT, expected_tokens, random_chat, session_of

from rushlight import llm
from rushlight.errors import FormatError, InputError
from rushlight.llm.tokenizer_files import TokenizerFiles

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]
ENDLESS = "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"


def assert_as_in_transformers(template, messages=MESSAGES, **variables):
    tokenizer = tokenizer_of(template)
    expected = expected_tokens(tokenizer, messages, **variables)
    assert session_of(tokenizer, template).chat_tokens(messages, variables) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=true) }}",
        "{{ messages | tojson(false, 2) }}{{ messages | tojson(true, none, (',', ':'), true) }}",
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n"
        "  {% generation %}{{ m.content * 3 }}{% endgeneration %}\n{% break %}{% endfor %}\n",
        "{{ strftime_now('%C') }}{{ eos_token }}{{ tools is none }}{{ thinking }}{{ 2 ** 5 }}",
        "{{ messages[0].update is defined }}{{ messages.pop or 1 }}{{ messages.__class__ }}",
        "{{ raise_exception.__globals__ }}{{ dict.update is defined }}{{ dict(a=1) }}",
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = 3 %}{{ n.a }}{{ n.self }}",
        "{{ dict.fromkeys('ab', 0) }}{{ cycler(1, 2).next() }}{{ joiner()() }}{{ documents }}",
        "{{ ('x' * 2000000) | length }}{{ messages | map(attribute='content') | join | e }}",
    ],
)
def test_templates_render_as_in_transformers(template):
    assert_as_in_transformers(template, thinking=False)


class Role(enum.StrEnum):
    USER = "user"


@dataclasses.dataclass
class Part:
    type: str
    image: object


class Message(pydantic.BaseModel):
    role: str
    content: str | None = None
    tool_calls: list[dict] | None = None


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"id": None}]},
        {"role": "assistant", "content": "a", "tool_calls": None},
        {"role": "assistant", "content": None},
        {"role": "assistant", "reasoning": "r", "content": "a"},
        {"role": "assistant", "reasoning": "r", "thinking": "t", "reasoning_content": None},
        {"role": Role.USER, "content": (Part("image", np.zeros(2)),), "n": np.bool_(False)},
        {"from": "human", "value": {1: 2.5}},
        Message(role="assistant", tool_calls=[{"a": 1}]),
    ],
)
def test_a_template_sees_what_transformers_shows_it(message):
    assert_as_in_transformers("{{ messages }}{{ extra }}", (message,), extra=message)


def test_random_conversations_give_transformers_tokens():
    tokenizer, draw = tokenizer_of(AGENT), random.Random(0)
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    session = session_of(tokenizer, AGENT)
    pieces = ["a", " ", "\n", "\r", "é", "<", "/", ">", "</think>", '"', "\\", "⠀", "%s", "{}"]
    for _ in range(200):
        messages, variables = random_chat(draw, pieces)
        expected = expected_tokens(tokenizer, messages, **variables)
        assert session.chat_tokens(messages, variables) == expected


@pytest.mark.parametrize("content", ["So ", [{"type": "text", "text": "So "}, {"type": "image"}]])
@pytest.mark.parametrize("field", [True, "reasoning"])
def test_the_last_message_can_be_continued(content, field):
    messages = [{"role": "assistant", "content": content, "reasoning": "Hm "}]
    assert_as_in_transformers(AGENT, messages, continue_final_message=field)


def test_named_templates_come_from_a_file_or_a_folder(tmp_path):
    templates = {"default": "d", "tool_use": "t{{ tools | length }}", "rag": "r"}
    tokenizer = tokenizer_of(templates)
    sessions = [llm.load(llm.export(model_of("llama"), tokenizer, 16).buffer)]
    tokenizer.save_pretrained(tmp_path / "files")
    tokenizer.save_pretrained(tmp_path / "listed")
    for each in (tmp_path / "listed").rglob("*.jinja"):
        each.unlink()
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    (tmp_path / "listed/tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    for folder in tmp_path / "files", tmp_path / "listed":
        assert (
            transformers.PreTrainedTokenizerFast.from_pretrained(folder).chat_template == templates
        )
        sessions.append(session_of(tokenizer, TokenizerFiles(folder).settings(8, []).templates))
    for variables in {}, {"tools": []}, {"tools": [{}]}, {"chat_template": "rag"}:
        expected = expected_tokens(tokenizer, MESSAGES, **variables)
        assert [each.chat_tokens(MESSAGES, variables) for each in sessions] == [expected] * 3
    with pytest.raises(InputError, match="no default chat template, only rag"):
        session_of(tokenizer, {"rag": "r"}).chat(MESSAGES)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__base__ }}", "sandbox.*__class__"),
        ("{{ messages.clear() }}", "sandbox.*clear"),
        ("{{ namespace(__html__=1) }}", "sandbox.*__html__"),
        ("{% for %}", "damaged"),
    ],
)
def test_a_template_is_held_to_the_sandbox(template, message):
    with pytest.raises(FormatError, match=message):
        scripted(template=template).chat(MESSAGES)


@pytest.mark.parametrize(
    "expression",
    [
        "'x' * 10**12",
        "'a'.ljust(10**9)",
        "'a' | center(10**9)",
        "'a'.zfill(10**9)",
        "'\t'.expandtabs(10**9)",
        "'{:1000000000}'.format(1)",
        "'%1000000000d' % 1",
        "('a' * 10**5).join(['b'] * 10**4)",
        "('a' * 10**5).replace('a', 'b' * 10**4)",
        "'a\nb' | indent(10**9)",
        "[1] | batch(10**9, 0) | list",
        "[1] | slice(10**9, 0) | list",
        "('a ' * 999) | wordwrap(1, wrapstring='b' * 10**6)",
        "[1] | tojson(indent=10**9)",
        "(1).to_bytes(10**9, 'big')",
        "double('a', 40)",
    ],
)
def test_a_template_is_held_to_its_memory(expression, monkeypatch):
    monkeypatch.setattr("rushlight.llm.templates.prompts._MOST_BYTES", 16 << 20)
    double = "{% macro double(s, n) %}{{ double(s ~ s, n - 1) if n else s }}{% endmacro %}"
    with pytest.raises(FormatError, match="more than 16 MB"):
        scripted(template=double + "{{ (" + expression + ") | length }}").chat(MESSAGES)


def test_the_limits_by_default():
    with pytest.raises(FormatError, match="more than 256 MB"):
        scripted(template="{{ 'a'.ljust(10**9) }}").chat(MESSAGES)
    with pytest.raises(InputError, match="1,000,000 characters"):
        scripted(template="{{ 'a'.ljust(10**6) }}").chat(MESSAGES)


@pytest.mark.parametrize("template", [ENDLESS, "{{ 9 ** (9 ** 8) > 0 }}"])
def test_a_template_is_held_to_its_time(template, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(FormatError, match=r"after 0\.1 seconds"):
        patch.setattr("rushlight.llm.templates.prompts._MOST_SECONDS", 0.1)
        scripted(template=template).chat(MESSAGES)
    assert_as_in_transformers("{{ messages }}")


def test_an_interrupted_template_leaves_no_answer_behind():
    session = scripted(template=ENDLESS)
    interrupt = threading.main_thread().ident, signal.SIGINT
    timer = threading.Timer(0.2, signal.pthread_kill, interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        session.chat(MESSAGES)
    signal.signal(signal.SIGINT, before)
    assert_as_in_transformers("{{ messages }}")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forks_each_get_their_own_prompts():
    session = scripted(template="{{ messages[0].content }}")

    def echoes(text):
        prompts = (session.chat_tokens([{"role": "user", "content": text}]) for _ in range(30))
        return all(session.tokenizer.decode(each) == text for each in prompts)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(echoes, "abc"))
    if (child := os.fork()) == 0:
        try:
            os._exit(int(not echoes("child")))
        finally:
            os._exit(2)
    assert echoes("parent") and os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses.*Roles must alternate"),
        ("{{ messages[5].content }}", "failed on these messages"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{% include 'other' %}", "no loader"),
    ],
)
def test_a_templates_own_failure_is_reported(template, message):
    with pytest.raises(InputError, match=message):
        scripted(template=template).chat(MESSAGES)
