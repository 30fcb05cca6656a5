"""The examples of these pages run as written, in order."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["python.md", "training.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert (tmp_path / "model.pte").exists()
