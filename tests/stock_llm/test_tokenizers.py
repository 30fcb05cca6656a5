"""Tokenizers that come apart from their models."""

import base64
import io
import json
import sys

import pytest
import sentencepiece
from pytorch_tokenizers.tiktoken import TiktokenTokenizer

import rushlight
from benchmarks.perplexity import texts
from rushlight.llm.tokenizer import TextStream
from rushlight.llm.tokenizer_files import TokenizerFiles

TEXT = "The licence's  12345 words,\n\nand 🕯 été"


def streamed(tokenizer, tokens):
    stream = TextStream(tokenizer)
    return "".join(map(stream.add, tokens)) + stream.rest()


@pytest.fixture
def tiktoken_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    pieces = [*(bytes([n]) for n in range(256)), b"he", b"The", b"34", b"45", b"  ", b"\n\n", b" w"]
    lines = [b"%s %d\n" % (base64.b64encode(piece), n) for n, piece in enumerate(pieces)]
    (tmp_path / "tokenizer.model").write_bytes(b"".join(lines))
    return tmp_path / "tokenizer.model"


def test_tiktoken_agrees_with_executorch(tiktoken_file):
    text = f"<|start_header_id|>{TEXT}<|end_header_id|><|eom_id|><|eot_id|><|end_of_text|>"
    expected = TiktokenTokenizer(str(tiktoken_file)).encode(
        text, bos=True, eos=False, allowed_special="all"
    )
    clean = tiktoken_file.read_bytes()
    for saved in clean, b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n") + b"\r\n":
        tiktoken_file.write_bytes(saved)
        files = TokenizerFiles(tiktoken_file)
        assert files.tokenizer.encode(text) == expected
    assert streamed(files.tokenizer, expected) == TEXT
    assert set(expected[-3:]) <= set(files.settings(8, []).stop_tokens)
    files.check_fits(263 + 256)
    with pytest.raises(rushlight.Error, match="has 519 tokens, and the model has 520"):
        files.check_fits(520)


def test_a_tiktoken_file_with_gaps_or_without_its_library_is_refused(tiktoken_file, monkeypatch):
    tiktoken_file.write_bytes(tiktoken_file.read_bytes().partition(b"\n")[2])
    with pytest.raises(rushlight.Error, match="some tokens are missing"):
        TokenizerFiles(tiktoken_file)
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    with pytest.raises(rushlight.Error, match=r"needs tiktoken.*\[tokenizers\]"):
        TokenizerFiles(tiktoken_file)


def test_sentencepiece_with_spelled_and_added_tokens(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts()["gpl"].splitlines()),
        model_writer=(written := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "minloglevel": 2},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    )
    (tmp_path / "tokenizer.model").write_bytes(written.getvalue())
    config = {"added_tokens_decoder": {"400": {"content": "<|end|>"}}, "eos_token": "<|end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    plain = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue()).encode(TEXT)

    files = TokenizerFiles(tmp_path)
    assert files.tokenizer.encode(TEXT) == [1, *plain]
    assert files.tokenizer.encode(f"<s>{TEXT}</s><|end|>", False) == [1, *plain, 2, 400]
    assert streamed(files.tokenizer, [1, *plain, 0, 2, 400, 999]) == TEXT
    assert files.settings(8, []).stop_tokens == [400]

    (tmp_path / "tokenizer.model").write_bytes(written.getvalue()[:1001])
    with pytest.raises(rushlight.Error, match="damaged SentencePiece"):
        TokenizerFiles(tmp_path)


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_a_folder_gives_its_template_stop_tokens_and_sampling(folder, saved):
    templates = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    for name, contents in {
        "tokenizer.json": json.loads((folder / "tokenizer.json").read_bytes()),
        "tokenizer_config.json": {"chat_template": templates, "eos_token": {"content": "<end>"}},
        "generation_config.json": {"eos_token_id": [3, 4], "do_sample": True, "top_p": 0.9},
    }.items():
        (folder / name).write_text(json.dumps(contents, indent=1), **saved)
    for path in folder, folder / "tokenizer.json":
        files = TokenizerFiles(path)
        settings = files.settings(8, [5])
        assert files.tokenizer.decode(files.tokenizer.encode(TEXT + "<end>")) == TEXT
        assert (settings.chat_template, settings.stop_tokens) == ("b", [3, 4, 5, 257])
        assert settings.special_tokens == {"eos_token": "<end>"}
        assert (settings.sampling.temperature, settings.sampling.top_p) == (1, 0.9)
    (folder / "chat_template.jinja").write_text("é", **{"encoding": "utf-8"} | saved)
    assert TokenizerFiles(folder).settings(8, []).chat_template == "é"
    # A file of another name may not belong with its neighbours.
    renamed = (folder / "tokenizer.json").rename(folder / "other.json")
    assert TokenizerFiles(renamed).settings(8, []).chat_template is None


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "is not a tokenizer"),
        ("tokenizer.json", b'{"version": "1.0", "mod', "tokenizer.json is damaged"),
        ("tokenizer_config.json", b"{'a': 1}", "tokenizer_config.json is not JSON"),
        ("generation_config.json", b"[]", "must hold a JSON object"),
        ("generation_config.json", b'{"do_sample": true, "top_p": 2}', "config.json: top_p"),
        ("generation_config.json", b'{"eos_token_id": "2"}', "config.json: eos_token_id"),
        ("chat_template.jinja", "é".encode("utf-16"), "jinja is not UTF-8"),
    ],
)
def test_a_damaged_file_is_named(folder, name, contents, message):
    (folder / name).write_bytes(contents)
    with pytest.raises(rushlight.Error, match=message):
        TokenizerFiles(folder).settings(8, [])


def test_another_models_tokenizer_is_refused(folder):
    with pytest.raises(rushlight.Error, match="258 tokens, and the model has 32,000"):
        TokenizerFiles(folder).check_fits(32_000)
