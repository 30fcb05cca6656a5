"""Templates render as in transformers, inside the sandbox and its limits."""

import sys

import pytest
from language_models import scripted, tokenizer_of

from rushlight.errors import FormatError, InputError

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=true) }}",
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n"
        "  {% generation %}{{ m.content * 3 }}{% endgeneration %}\n{% break %}{% endfor %}\n",
        "{{ strftime_now('%C') }}{{ eos_token }}{{ tools is none }}{{ thinking }}{{ 2 ** 5 }}",
    ],
)
def test_templates_render_as_in_transformers(template):
    expected = tokenizer_of(template).apply_chat_template(MESSAGES, thinking=False)["input_ids"]
    assert scripted(template=template).chat_tokens(MESSAGES, {"thinking": False}) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__ }}", "sandbox.*__class__"),
        ("{{ raise_exception.__globals__ }}", "sandbox.*__globals__"),
        ("{{ messages.clear() }}", "sandbox.*clear"),
        ("{{ 'x' * 10 ** 12 }}", "too large"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "steps",
        ),
        ("{% for %}", "damaged"),
    ],
)
def test_a_template_is_held_to_the_sandbox(template, message):
    tracer = sys.gettrace()
    with pytest.raises(FormatError, match=message):
        scripted(template=template).chat(MESSAGES)
    assert len(MESSAGES) == 2 and sys.gettrace() is tracer


def test_a_template_that_keeps_growing_is_stopped(monkeypatch):
    peaks = iter(range(0, 1 << 40, 1 << 26))
    monkeypatch.setattr("rushlight.llm.template._peak_bytes", lambda: next(peaks))
    with pytest.raises(FormatError, match="more than 256 MB"):
        scripted(template="{% for a in range(9) %}{{ a }}{% endfor %}").chat(MESSAGES)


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
