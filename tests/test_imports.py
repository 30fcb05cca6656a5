"""What each package offers where PyTorch is not installed."""

import subprocess
import sys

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
