"""The manual's examples run as written, in order, and its commands and links exist."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from language_models import model_of, tokenizer_of

import rushlight
from rushlight.cli.main import commands

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


def command_lines(text):
    lines = re.findall(r"^ *rushlight (.*?)(?: &&| <.*)?$", text.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def taken_for_granted(page):
    """The names and files that a page's examples leave to the reader."""
    net, x = torch.nn.Linear(16, 4).eval(), torch.randn(1, 16)
    if name := {"formats.md": "model.pte", "limits.md": "upload.pte"}.get(page):
        rushlight.export(net, (x,)).save(name)
    if page == "chat.md":
        rushlight.llm.export(model_of("llama"), tokenizer_of(), context=400).save("chat.pte")
    names = {"model": net, "module": net, "x": x, "inputs": (x,), "samples": [(x,)]}
    return names | {"rushlight": rushlight, "np": np, "tokenizer": tokenizer_of()}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rushlight.runtime.callbacks._backends", {})
    Path("examples.py").write_text("".join(examples(page, "python")), "utf-8")
    runpy.run_path("examples.py", taken_for_granted(page))


def test_commands_on_the_readers_own_model_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (source,) = (text for text in examples("command-line.md", "python") if "def build" in text)
    Path("my_model.py").write_text(source)
    pages = "command-line.md", "README.md"
    lines = command_lines("".join(text for page in pages for text in examples(page, "sh")))
    ours = [words for words in lines if "model.pte" in words]
    assert {words[0] for words in ours} == {"export", "inspect", "profile", "build"}
    for words in ours:
        commands.main(words, standalone_mode=False)


def test_every_command_shown_takes_its_options():
    texts = [text for page in PAGES for text in examples(page, "sh")]
    texts += [command.help for command in (commands, *commands.commands.values())]
    lines = command_lines("\n".join(texts))
    assert {name for name, *_ in lines} == set(commands.commands)
    for name, *arguments in lines:
        if "--list-targets" not in arguments:
            commands.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", PAGES[page].read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / file if file else PAGES[page]
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_dotted_names_need_no_import_of_their_own():
    code = "import rushlight; rushlight.runtime.Runtime, rushlight.backends.example"
    subprocess.run([sys.executable, "-c", code], check=True)
