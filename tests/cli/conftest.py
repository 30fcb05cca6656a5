import json
import sys
from importlib.resources import files
from typing import NamedTuple

import pytest
from PIL import Image

from rushlight.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Shell:
    """Runs the command in this process, which saves importing torch for each case."""

    def __init__(self, capsys, monkeypatch):
        self.capsys, self.monkeypatch = capsys, monkeypatch

    def outcome(self, *arguments):
        self.monkeypatch.setattr(sys, "argv", ["rushlight", *map(str, arguments)])
        self.monkeypatch.setattr(sys, "path", list(sys.path))
        self.capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main("rushlight")
        return Outcome(stop.value.code or 0, *self.capsys.readouterr())

    def __call__(self, *arguments):
        outcome = self.outcome(*arguments)
        assert (outcome.status, outcome.err) == (0, "")
        return outcome.out

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"), parse_constant=pytest.fail)

    def refusal(self, *arguments, status=1):
        outcome = self.outcome(*arguments)
        assert outcome.status == status
        assert outcome.err.startswith("error: ") and outcome.err.count("\n") == 1
        return outcome.err


@pytest.fixture
def shell(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys, monkeypatch)


@pytest.fixture(scope="session")
def cat():
    return Image.open(files("skimage") / "data" / "chelsea.png").convert("RGB")
