"""What each package offers where PyTorch is not installed, and says of a broken library."""

import subprocess
import sys

import pytest

import rushlight
from rushlight.lazy import explaining_imports, require

SCRIPT = r"""
import sys
sys.modules["torch"] = None
import pytest, rushlight

assert not {"numpy", "rushlight.runtime"} & sys.modules.keys()
rushlight.load, rushlight.llm.load, rushlight.training.load, rushlight.standalone.build
rushlight.devtools.profiling, rushlight.backends.arm.EthosUCompileSpec, rushlight.formats.Cord
assert not any(hasattr(rushlight.backends, name) for name in ("absent", "_hidden", "a.b"))
for use in (
    lambda: rushlight.export(None),
    lambda: rushlight.llm.export,
    lambda: rushlight.training.export,
    lambda: rushlight.devtools.compare,
    lambda: rushlight.backends.tflite.export,
    lambda: rushlight.backends.arm.EthosUPartitioner,
):
    with pytest.raises(rushlight.Error, match=r'needs torch.*pip install ".\[export\]"'):
        use()
"""


def test_running_needs_no_torch_and_exporting_names_the_extra():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Installs `outer`, which imports `inner`, with the given source."""

    def install(source):
        (tmp_path / "outer.py").write_text("import inner")
        (tmp_path / "inner.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent", "ModuleNotFoundError: No module named 'absent'"),
        ("raise OSError('no libz.so')", "OSError: no libz.so"),
        ("raise ModuleNotFoundError('vague') from ValueError('exact')", "ValueError: exact"),
    ],
)
def test_a_broken_library_is_named_with_the_cause(library, source, cause):
    library(source)
    message = f"^outer is installed, but fails to import, in inner: {cause}$"
    with pytest.raises(rushlight.Error, match=message):
        require("outer", "this", "all")
    with pytest.raises(rushlight.Error, match=message), explaining_imports():
        import outer  # noqa: F401


def test_other_errors_pass():
    with pytest.raises(KeyError), explaining_imports():
        {}[0]


@pytest.mark.parametrize("dependency", ["regex", "safetensors"])  # imported at once, and on use
def test_a_broken_dependency_of_transformers_is_named(tmp_path, dependency):
    (tmp_path / f"{dependency}.py").write_text("raise ImportError('undefined symbol: f')")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    command = [sys.executable, "-m", "rushlight", "export", "./", "-o", "m.pte"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr == (
        f"error: transformers is installed, but fails to import, in {dependency}: "
        "ImportError: undefined symbol: f\n"
    )
