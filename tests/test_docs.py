"""The examples of these pages run as written, in order."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["python.md", "training.md", "dynamic.md", "quantization.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    (tmp_path / "examples.py").write_text("".join(examples))
    runpy.run_path("examples.py")


def test_dotted_names_need_no_import_of_their_own():
    code = "import rushlight; rushlight.runtime.Runtime, rushlight.backends.example"
    subprocess.run([sys.executable, "-c", code], check=True)
