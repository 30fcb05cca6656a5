"""`rushlight chat`, and `rushlight export` of a language model."""

import io
import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from language_models import END, greedy, model_of, scripted, tokenizer_of

import rushlight
from rushlight.llm.settings import SETTINGS


@pytest.fixture
def talk(shell, monkeypatch):
    def talk(session, typed, *options):
        monkeypatch.setattr("rushlight.llm.load", lambda *arguments: session)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        return shell.outcome("chat", "m.pte", *options)

    return talk


def last_prompt(session):
    return session.tokenizer.backend.decode(session.feeder.cache, skip_special_tokens=False)


@pytest.mark.parametrize(("options", "ends"), [((), 1), (("--parse-special",), 2)])
def test_a_special_token_in_a_message_stays_text(talk, options, ends):
    session = scripted(END)
    talk(session, b"a<end>b\n", *options)
    assert last_prompt(session) == "u:a<end>b<end>a:" and session.feeder.cache.count(END) == ends


def test_each_line_is_a_turn(talk):
    session = scripted("one", END, "two", END)
    status, out, err = talk(session, b"\xef\xbb\xbfa\r\n\r\nb", "--system", "Be brief")
    assert (status, out) == (0, "one\ntwo\n")
    assert last_prompt(session) == "s:Be brief<end>u:a<end>a:one<end>u:b<end>a:two"
    assert re.findall(r"prompt: (\d+) tokens.*reply: 4 tokens, [\d.]+ tokens/s", err) == ["17", "7"]


def test_ctrl_c_stops_the_reply_and_keeps_the_conversation(talk):
    session = scripted("on", KeyboardInterrupt(), KeyboardInterrupt(), "two", END)
    status, out, err = talk(session, b"a\nunanswered\nb\n")
    assert (status, out, err.count("interrupted")) == (0, "on\n\ntwo\n", 2)
    assert last_prompt(session) == "u:a<end>a:on<end>u:b<end>a:two"
    assert talk(scripted(KeyboardInterrupt()), b"", "--prompt", "a").status == 130


def test_json_is_a_line_for_each_reply(talk):
    status, out, err = talk(scripted("o\x1bne", END, "two", END), b"a\rb\r", "--json")
    first, second = map(json.loads, out.splitlines())
    assert (status, err, first["text"], second["stop_reason"]) == (0, "", "o\x1bne", "stop")
    assert first["tokens"] == {"prompt": 6, "cached": 0, "reply": 5}


def test_a_folder_edited_by_hand_is_read_rightly_or_refused(shell, monkeypatch):
    model_of("llama").save_pretrained("folder")
    tokenizer_of().save_pretrained("folder")
    template, generation = Path("folder/chat_template.jinja"), Path("folder/generation_config.json")
    template.write_text(clean := template.read_text(), "utf-8-sig")
    monkeypatch.setattr("rushlight.llm.decoder.Decoder.trace", lambda self: None)
    monkeypatch.setattr("rushlight.api.export", lambda program, properties, **_: properties)
    assert rushlight.llm.export("folder")[SETTINGS]["chat_template"] == clean
    for text, cause in (('{"eos_token_id": 7,}', "JSON"), ('{"eos_token_id": "7"}', "eos_token")):
        generation.write_text(text)
        assert cause in shell.refusal("export", "folder", "-o", "m.pte")
    assert "no such folder" in shell.refusal("export", "./missing", "-o", "m.pte")


def test_clear_starts_again(talk):
    session = scripted("one", END, "two", END)
    talk(session, b"a\n/clear\nb\n")
    assert last_prompt(session) == "u:b<end>a:two"


def test_a_full_context_forgets_the_oldest_turns(talk):
    session = scripted("1", END, "2", END, "3" * 40, context=32)
    status, _, err = talk(session, b"aaaa\nb\nc\n", "--system", "s")
    assert status == 0 and "oldest 2 messages are forgotten" in err
    assert "stopped because the context is full" in err
    assert last_prompt(session).startswith("s:s<end>u:b<end>a:2<end>u:c<end>a:333")


def test_the_models_text_is_inert(talk):
    session = scripted("a\x1b[2J\r\x9b\u202e\tb\n👩‍🚀", END)
    assert talk(session, b"x\n").out == "a\\x1b[2J\\r\\x9b\\u202e\tb\n👩‍🚀\n"


def test_a_model_with_no_template_continues_the_text(talk):
    session = scripted(" time", END, template=None)
    status, out, err = talk(session, b"", "--prompt", "Once upon a")
    assert (status, out, last_prompt(session)) == (0, " time\n", "Once upon a time")
    assert "no chat template" in err


@pytest.mark.parametrize(
    ("typed", "options", "message"),
    [
        (b"", ["--prompt", " "], "the prompt is empty"),
        (b"x" * 300, [], "305 tokens, and the model's context holds 200"),
        (b"\n\xff\n", [], "line 2 of standard input is not UTF-8"),
        ("Hi".encode("utf-16-le"), [], "line 1 of standard input is not UTF-8"),
        (b"", ["--prompt", "\udcff"], "not valid Unicode"),
        (b"", ["--prompt", "a", "--repetition-penalty", "inf"], "repetition_penalty must be"),
    ],
)
def test_a_bad_prompt_is_refused(talk, typed, options, message):
    status, out, err = talk(scripted(), typed, *options)
    assert (status, out) == (1, "") and message in err


def test_a_closed_input_is_named(shell, monkeypatch):
    monkeypatch.setattr("rushlight.llm.load", lambda *arguments: scripted())
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input is closed" in shell.refusal("chat", "m.pte")


def test_another_kind_of_model_is_refused(shell):
    rushlight.export(torch.nn.ReLU(), (torch.ones(2),)).save("m.pte")
    assert "language model" in shell.refusal("chat", "m.pte")
    assert "--context is for" in shell.refusal(
        "export", "m.pt2", "-o", "m.pte", "--context", "8", status=2
    )


def test_a_folder_is_exported_and_chats_without_torch(shell):
    model, tokenizer = model_of("llama"), tokenizer_of()
    model.save_pretrained("folder")
    assert "tokenizer" in shell.refusal("export", "folder", "-o", "m.pte")
    tokenizer.save_pretrained("folder")
    assert "at most 512" in shell.refusal("export", "folder", "-o", "m.pte", "--context", "513")
    shell("export", "folder", "-o", "m.pte", "--context", "64")

    messages = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    letters = re.findall("[A-Za-z]", tokenizer.decode(greedy(model, prompt, 40)))
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None);"
        "from rushlight.cli.main import main; main()"
    )
    command = [sys.executable, "-c", code, "chat", "m.pte", "--max-tokens", "40"]
    keyboard, terminal = pty.openpty()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, stdin=terminal, encoding="utf-8", **pipes) as chat:
        try:
            assert chat.stdout.read(2) == "> "
            os.write(keyboard, b"x" * 99 + b"\n")
            assert chat.stdout.read(2) == "> "
            os.write(keyboard, b"Hi\n\x04")
            out, err = chat.communicate(timeout=300)
        finally:
            chat.send_signal(signal.SIGKILL)
            os.close(keyboard), os.close(terminal)
    assert chat.returncode == 0 and "error: the prompt has 104 tokens" in err
    assert letters and re.findall("[A-Za-z]", re.sub(r"\\(x..|r)", "", out)) == letters
