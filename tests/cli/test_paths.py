"""Every command, on paths and arrays as people have them."""

import json
from pathlib import Path

import numpy as np
import pytest
from standalone.running import HOST

MODEL = """
import torch

def build():
    print("Building")
    layer = torch.nn.Linear(4, 2)
    layer.weight.data, layer.bias.data = torch.eye(2, 4), torch.ones(2)
    return layer, torch.ones(3, 4)
"""
X = np.arange(12, dtype="f4").reshape(3, 4)


def document(shell, *arguments):
    """Whatever else is said, standard output holds JSON alone."""
    status, out, err = shell.outcome(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)


# The second is Latin-1 on a system of UTF-8.
@pytest.mark.parametrize("name", ["Mes modèles 猫 [1] & 'co'", "caf\udce9 %s"])
def test_spaces_and_other_letters(shell, name):
    Path(name).mkdir()
    suffixes = ".py", ".pte", ".npy", ".npz", ".html", ".json", " library"
    script, model, x, results, page, trace, library = (Path(name, name + s) for s in suffixes)
    script.write_text(MODEL)
    np.save(x, np.asfortranarray(X).astype(">f4"))
    source, int8 = f"{script}:build", ["--quantize", "int8", "--calibration", name]
    report = document(shell, "export", source, "-o", model, "--external-weights", *int8)
    assert (report["file"], report["bytes"]) == (str(model), model.stat().st_size)
    assert list(report["quantization"]["quantized"].values()) == ["int8"]
    assert document(shell, "compare", source, model, name)["outputs"][0] > 30

    shell("run", model, x, "-o", results)
    with np.load(results) as saved:
        np.testing.assert_allclose(saved["output"], X[:, :2] + 1, atol=0.1)
    np.savez_compressed(results, input=np.load(x))
    assert shell("run", model, results) == shell("run", model, x)
    assert "median" in shell("bench", model, x, "--seconds", 0)
    shell("profile", model, x, "--seconds", 0, "--trace", trace)
    assert shell.json("inspect", model, "--html", page)["file"] == str(model)
    built = shell.json("build", model, "--target", HOST, "-o", library)["files"]
    assert built and all(Path(path).stat().st_size for path in (page, trace, *built))
    assert "not a language model" in shell.refusal("chat", model)
