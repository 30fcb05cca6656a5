"""Prompts, limits and streaming, on a model that follows a script."""

import random

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from language_models import END, scripted

from rushlight.errors import ExecutionError, FormatError, InputError
from rushlight.llm.sampling import Sampling
from rushlight.llm.settings import Settings
from rushlight.llm.tokenizer import JsonTokenizer, TextStream

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_character_split_across_tokens_streams_whole():
    reply = scripted("é日本🙂!", END).chat(HELLO)
    assert list(reply) == ["é", "日", "本", "🙂", "!"]
    assert (len(reply.tokens), reply.stop_reason) == (14, "stop")


def test_a_limit_leaves_no_half_character():
    reply = scripted("a🙂").generate("x", max_tokens=3)
    assert (list(reply), reply.stop_reason) == (["a"], "max_tokens")
    assert list(scripted().generate("x", max_tokens=0)) == []


def test_streaming_gives_the_whole_texts_spaces_and_bytes():
    """As SentencePiece spells text: a mark for a space, and bytes for rare characters."""
    pieces = ["▁the", "▁", "cat", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<s>"])
    tokenizer, draw = JsonTokenizer(backend.to_str().encode()), random.Random(0)
    words = [[0], [1], [2], [len(pieces)], *([3 + b for b in c.encode()] for c in "é日🙂")]
    for _ in range(300):
        prompt, rest = ([t for w in draw.choices(words, k=k) for t in w] for k in (2, 8))
        prompt = [2, *prompt]
        stream = TextStream(tokenizer, after=prompt)
        text = "".join(map(stream.add, rest)) + stream.rest()
        assert tokenizer.decode(prompt) + text == tokenizer.decode(prompt + rest)


@pytest.mark.parametrize(("prompt", "text"), [("1234", "abcde"), ("12345678", "a")])
def test_a_full_context_ends_the_reply(prompt, text):
    reply = scripted("abcdefgh", context=8).generate(prompt)
    assert ("".join(reply), reply.stop_reason) == (text, "context")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.generate("x" * 201), "201 tokens.*holds 200"),
        (lambda s: s.generate("x" * 10**7), "10,000,000 characters"),
        (lambda s: s.chat([{"role": "user", "content": "x" * 200}]), "205 tokens"),
        (lambda s: s.logits([1] * 201), "201 tokens"),
        (lambda s: s.generate(""), "empty"),
        (lambda s: s.logits([]), "empty"),
        (lambda s: s.logits([[1]]), "flat list"),
        (lambda s: s.logits([288]), "no token 288"),
        (lambda s: s.generate([-1]), "no token -1"),
        (lambda s: s.generate(b"x"), "flat list"),
        (lambda s: s.generate("\udcff"), "not valid Unicode"),
        (lambda s: s.chat([]), "one or more"),
        (lambda s: s.chat("Hello"), "must be a list"),
        (lambda s: s.chat([{"role": "user"}]), "must be a list"),
        (lambda s: s.generate("x", max_tokens=-1), "max_tokens"),
        (lambda s: s.generate("x", temperature=float("nan")), "temperature"),
        (lambda s: s.generate("x", top_k=1.5), "top_k"),
        (lambda s: s.generate("x", top_p=2), "top_p"),
        (lambda s: s.generate("x", seed="a"), "seed"),
    ],
)
def test_a_bad_call_is_refused_at_once(call, message):
    session = scripted("ok", END)
    with pytest.raises(InputError, match=message):
        call(session)
    assert "".join(session.generate("x")) == "ok"


def test_a_model_with_no_template_only_generates():
    session = scripted("ok", END, template=None)
    with pytest.raises(InputError, match="no chat template; generate"):
        session.chat(HELLO)
    assert "".join(session.generate("x")) == "ok"


def test_only_the_common_prefix_is_reused():
    session = scripted("a", END, END, END, KeyboardInterrupt(), END)
    for prompt, cached in (("12345", 0), ("12345a67", 6), ("123", 2), ("1x", None), ("123", 1)):
        reply = session.generate(prompt)
        if cached is None:
            with pytest.raises(KeyboardInterrupt):
                list(reply)
        else:
            list(reply)
            assert reply.cached_tokens == cached
            assert session.tokenizer.decode(session.feeder.cache) == prompt + reply.text


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(1.0),
        Sampling(0.5, top_k=5),
        Sampling(2.0, top_p=0.6),
        Sampling(1.5, top_k=12, top_p=0.8, repetition_penalty=2.0),
        Sampling(1.0, top_k=1000, top_p=1e-9),
    ],
)
def test_draws_follow_transformers_distribution(sampling):
    logits = 2 * torch.randn(1, 40)
    history = logits.argsort()[:, -12::2]
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
            transformers.TemperatureLogitsWarper(sampling.temperature),
            transformers.TopKLogitsWarper(sampling.top_k or 40),
            transformers.TopPLogitsWarper(sampling.top_p),
        ]
    )
    expected, draw = steps(history, logits.clone()).softmax(1)[0].numpy(), random.Random(0)
    chosen = [sampling.choose(logits[0].numpy(), history[0].tolist(), draw) for _ in range(4000)]
    shares = np.bincount(chosen, minlength=40) / len(chosen)
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares, expected, atol=0.025)


def test_extreme_logits_and_temperatures():
    logits, draw = np.array([-np.inf, 3e38, 1, -3e38], np.float32), random.Random(0)
    for sampling in (Sampling(1e-300), Sampling(1.0, top_p=0), Sampling()):
        assert sampling.choose(logits, [0], draw) == 1
    assert Sampling(1e300).choose(logits[::2], [0], draw) == 1
    with pytest.raises(ExecutionError, match="nan"):
        Sampling().choose(np.array([1, np.nan], np.float32), [0], draw)


def test_a_seed_repeats_a_reply():
    def tokens(seed):
        reply = scripted("x" * 9).generate("x", max_tokens=9, top_p=0.9, seed=seed)
        list(reply)
        return reply.tokens

    assert tokens(1) == tokens(1) != tokens(2)


@pytest.mark.parametrize(
    "change",
    [{"context": 0}, {"stop_tokens": ["a"]}, {"chat_template": 1}, {"sampling": {"top_p": 9}}],
)
def test_damaged_properties_are_refused(change):
    stored = Settings(8).to_property()
    assert Settings.from_property(stored) == Settings(8)
    with pytest.raises(FormatError, match="damaged"):
        Settings.from_property(stored | change)
    with pytest.raises(FormatError, match="damaged"):
        JsonTokenizer.unpack(str(change))
