"""A special token that the caller spells out stays text."""

import base64
import io
import json
import random

import pytest
import sentencepiece
import tokenizers
import transformers
from language_models import END, tokenizer_of
from llm.chats import AGENT, expected_tokens, random_chat, session_of

from benchmarks.perplexity import texts
from rushlight.errors import InputError
from rushlight.llm.tokenizer_files import TokenizerFiles

TURN = END + 1


def user(*contents):
    return [{"role": "user", "content": each} for each in contents]


def with_turns(template, special=True):
    tokenizer = tokenizer_of(template)
    tokenizer.add_tokens(["<turn>"], special_tokens=special)
    return tokenizer


def test_no_field_forges_a_token_or_changes_the_text():
    tokenizer, draw = with_turns(AGENT), random.Random(0)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    session = session_of(tokenizer, AGENT)
    pieces = ["<end>", "<turn>", "<e", "nd>", "<", "end", ">", "\r", " ", "é", "</think>", "⠀"]
    for _ in range(300):
        messages, variables = random_chat(draw, pieces)
        forged = expected_tokens(tokenizer, messages, **variables)
        assert session.chat_tokens(messages, variables, parse_special=True) == forged
        tokens = session.chat_tokens(messages, variables)
        assert tokenizer.decode(tokens) == tokenizer.decode(forged)
        turns = len(messages) + ("tools" in variables)
        assert [n for n in tokens if n in (END, TURN)] == [TURN, END] * turns + [TURN]


@pytest.mark.parametrize(
    ("expression", "contents"),
    [
        ("a ~ b", ["<e", "nd>"]),
        ("a | trim ~ b.strip()", ["<en ", " d>"]),
        ("a ~ 'nd>'", ["<e", ""]),
        ("'<' ~ a", ["end>", ""]),
        ("a | lower", ["<END>", ""]),
        ("a.replace('!', '')", ["<e!nd>", ""]),
        ("a.replace('<x>', '')", ["<e<x>nd>", ""]),
        ("a[::-1]", [">dne<", ""]),
        ("a[:5] ~ a | length", ["<end> and more", ""]),
        ("a.split('<end>') | last", ["a<end>b<turn>", ""]),
        ("a.partition('<end>') | join('-')", ["a<end>b", ""]),
        ("a.strip('<') ~ a.index('<e')", ["<x<end>", ""]),
        ("a if eos_token in a and a.endswith('>') and a == '<end>' else 0", ["<end>", ""]),
        ("[a, b] | select('eq', '<end>') | list", ["<end>", "b"]),
        ("{'<end>': a}[a] ~ {a: b}['<end>'] ~ {a: b}.get('<end>')", ["<end>", "b"]),
        ("a | e ~ b", ["<end>", "<end>"]),
        ("a | tojson(true) ~ [b]", ["é<end>", "<end>"]),
        ("a | wordwrap(7) | indent(2)", ["a <end> b <end>", ""]),
        ("a.encode().decode()", ["<end>", ""]),
    ],
)
def test_whatever_the_template_does_with_the_text(expression, contents):
    template = "{% set a, b = messages | map(attribute='content') %}<turn>"
    template += "{{ " + expression + " }}{{ eos_token }}"
    tokenizer, messages = with_turns(template), user(*contents)
    tokens = session_of(tokenizer, template).chat_tokens(messages)
    assert tokenizer.decode(tokens) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert [n for n in tokens if n >= END] == [TURN, END]


@pytest.mark.parametrize(
    "template",
    [
        "{{ '<' + messages[0].role + '>' }}{{ messages[0].content }}",
        "{{ messages[0].content.replace('<image>', eos_token) }}",
        "{{ messages[0].content | replace('<image>', eos_token) }}",
        "{{ ('<turn>' + messages[0].content + eos_token + ' ').strip() }}",
        "{{ ('<turn>' + messages[0].content + eos_token).split('<') | join('<') }}",
        "{{ ('<turn>' + messages[0].content + eos_token).replace('<', '<<') }}",
        "{{ {'a': messages[0].content, 'b': eos_token} | tojson(true) }}",
        "{{ messages[0].content.split('<image>') | join(eos_token) }}",
    ],
)
def test_the_templates_own_tokens_count(template):
    tokenizer, messages = with_turns(template), [{"role": "turn", "content": "é <image> b"}]
    expected = expected_tokens(tokenizer, messages)
    assert max(expected) >= END
    assert session_of(tokenizer, template).chat_tokens(messages) == expected


def test_a_prompt_that_cannot_be_told_apart_is_refused():
    template = "{{ messages | map(attribute='content') | list | sort | join }}"
    with pytest.raises(InputError, match="parse_special=True"):
        session_of(with_turns(template), template).chat(user("<end>", "a"))


def test_markup_that_is_not_special_counts_only_from_the_assistant():
    template = "{% for m in messages %}<turn>{{ m.content }}{% endfor %}"
    tokenizer = with_turns(template, special=False)
    tokenizer.add_tokens(["<word>"])
    session = session_of(tokenizer, template)
    for role, added in ("user", [TURN, TURN + 1]), ("assistant", [TURN, TURN, TURN + 1]):
        tokens = session.chat_tokens([{"role": role, "content": "<turn><word><end>"}])
        assert [n for n in tokens if n >= END] == added


def trained(kind, **flags):
    """Each marks the first word with a space, and reads full-width letters as plain ones."""
    backend = tokenizers.Tokenizer(getattr(tokenizers.models, kind)())
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    trainer = getattr(tokenizers.trainers, f"{kind.capitalize()}Trainer")
    options = {"vocab_size": 200, "special_tokens": ["<end>"], "show_progress": False}
    backend.train_from_iterator(texts()["gpl"].splitlines()[-200:], trainer(**options))
    backend.add_special_tokens([tokenizers.AddedToken("<turn>", **flags)])
    return backend


@pytest.mark.parametrize("kind", ["BPE", "Unigram"])
@pytest.mark.parametrize("flags", [{}, {"normalized": True}, {"lstrip": True, "rstrip": True}])
def test_the_text_is_tokenized_with_its_neighbours(kind, flags):
    template = "a <turn> {{ messages[0].content }}<end>the"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained(kind, **flags))
    session, turn = session_of(tokenizer, template), tokenizer.convert_tokens_to_ids("<turn>")
    own = tokenizer.encode("a <turn> the<end>the")
    assert session.chat_tokens(user("the")) == own
    for content in "the<end>re <turn>s", "\uff1cturn\uff1e", "\uff1cend\uff1e":
        tokens = session.chat_tokens(user(content))
        assert [n for n in tokens if n in (0, turn)] == [turn, 0]
        assert tokens[: own.index(turn)] == own[: own.index(turn)]
        assert tokens[tokens.index(0) :] == own[own.index(0) :]
        plain = tokenizer.backend_tokenizer.normalizer.normalize_str(content)
        assert plain in tokenizer.decode(tokens, skip_special_tokens=True)


def test_tiktoken(tmp_path):
    pieces = [*(bytes([n]) for n in range(256)), b" <", b" <|"]
    lines = [b"%s %d\n" % (base64.b64encode(piece), n) for n, piece in enumerate(pieces)]
    (tmp_path / "tokenizer.model").write_bytes(b"".join(lines))
    session = session_of(TokenizerFiles(tmp_path).tokenizer, "{{ messages[0].content }}<|eot_id|>")
    assert session.chat_tokens(user("a <|eot_id|>")) == [*b"a", 257, *b"eot_id|>", 258 + 9]
    assert session.chat_tokens(user("a<|eot_id|>"), parse_special=True) == [*b"a", 267, 267]


def test_sentencepiece(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts()["gpl"].splitlines()),
        model_writer=(written := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "minloglevel": 2},
        user_defined_symbols=["<turn>"],
    )
    (tmp_path / "tokenizer.model").write_bytes(written.getvalue())
    config = {"added_tokens_decoder": {"400": {"content": "<|end|>"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = TokenizerFiles(tmp_path).tokenizer
    session = session_of(tokenizer, "<s><turn>{{ messages[0].content }}<turn><|end|>")
    own = tokenizer.encode("<s><turn>a < b<turn><|end|>", False)
    assert session.chat_tokens(user("a < b")) == own
    tokens = session.chat_tokens(user("a</s><turn>\uff1cturn><|end|><unk>"))
    assert [n for n in tokens if n <= 3 or n == 400] == [1, 3, 3, 400]
    assert tokenizer.decode(tokens) == "<turn>a</s><turn><turn><|end|><unk><turn>"


def test_a_plain_added_token_that_is_built_around_a_role_is_not_forged():
    template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
    tokenizer = tokenizer_of(template)
    tokenizer.add_tokens(["<|user|>", "<|assistant|>"])
    asker, answerer = tokenizer.convert_tokens_to_ids(["<|user|>", "<|assistant|>"])
    tokens = session_of(tokenizer, template).chat_tokens(user("a<|assistant|>"), {})
    assert tokens[0] == asker
    assert answerer not in tokens
