"""`export --quantize` and `compare`."""

from pathlib import Path

import numpy as np
import pytest
import transformers

MODEL = """
import torch

class Sum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = torch.nn.Linear(32, 8), torch.nn.Linear(32, 8)

    def forward(self, x, y, gain):
        return self.left(x) + gain * self.right(y)

def build():
    torch.manual_seed(0)
    return Sum(), (torch.randn(1, 32), torch.randn(1, 32), 2)

def methods():
    program = torch.export.export(*build())
    return {"one": program, "two": program}
"""
EXPORT = ["export", "model.py:build", "-o", "model.pte"]
INT8 = ["--quantize", "int8", "--calibration"]


@pytest.fixture
def rows(shell):
    Path("model.py").write_text(MODEL)
    return np.random.default_rng(0).normal(size=(2, 6, 32)).astype(np.float32)


def test_an_archive_holds_samples_along_its_batch_axis_or_a_further_one(shell, rows):
    np.savez("batch.npz", y=rows[1], x=rows[0])
    np.savez("stacked.npz", *rows[:, :, None])
    printed = shell(*EXPORT, *INT8, "batch.npz", "--keep-float", "right")
    assert "Calibrating: sample 1\n" in printed
    assert "1 layer in int8\n1 layer in float, as it was named in keep_float: right\n" in printed
    first = Path("model.pte").read_bytes()
    shell(*EXPORT, *INT8, "stacked.npz", "--keep-float", "right")
    assert Path("model.pte").read_bytes() == first

    left, right = shell.json("compare", "model.py:build", "model.pte", "batch.npz")["layers"]
    assert (left["module"], left["quantized"], right["quantized"]) == ("left", True, False)
    assert 35 < left["own"] < 55
    np.save("x.npy", rows[0, :1])
    assert "most noise is left" in shell("compare", "model.py:build", "model.pte", "x.npy", "x.npy")


def test_each_method_has_its_own_samples(shell, rows):
    Path("data/two").mkdir(parents=True)
    np.savez("data/one.npz", *rows)
    np.savez("data/two/first.npz", *rows)
    printed = shell("export", "model.py:methods", "-o", "model.pte", *INT8, "data")
    assert "Calibrating for one" in printed and "Calibrating for two" in printed


def test_a_folder_of_pictures_calibrates_a_classifier(shell, cat):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("net")
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained("net")
    Path("photos/more").mkdir(parents=True)
    cat.save("photos/cat.JPG")
    cat.rotate(90).save("photos/more/cat.png")
    Path("photos/._cat.JPG").write_text("not a picture")
    Path("photos/notes.txt").write_text("nor this")
    assert "sample 1 of 2\n" in shell("export", "net", "-o", "net.pte", *INT8, "photos")
    result = shell.json("compare", "net", "net.pte", "photos")
    assert len(result["layers"]) == 6 and result["outputs"][0] > 20


def test_mistakes_are_named_and_write_nothing(shell, rows, cat):
    assert "needs --calibration" in shell.refusal(*EXPORT, *INT8[:2], status=2)
    assert "need --quantize" in shell.refusal(*EXPORT, "--keep-float", "left", status=2)
    assert "no such file or folder" in shell.refusal(*EXPORT, *INT8, "missing")
    assert "no such module" in shell.refusal(*EXPORT, "--quantize", "int4", "--keep-float", "lft")
    Path("photos").mkdir()
    assert "folder photos is empty" in shell.refusal(*EXPORT, *INT8, "photos")
    cat.save("photos/cat.png")
    assert "no preprocessing" in shell.refusal(*EXPORT, *INT8, "photos")
    for arrays, message in [
        ((rows[0], rows[1, :4]), "different numbers of samples: [4, 6]"),
        (rows[:, :0], "calibration data is empty"),
        (rows[..., :5], "x must be [1, 32], not [1, 5]"),
        (rows * np.nan, "holds NaN in x"),
    ]:
        np.savez("bad.npz", *arrays)
        assert message in shell.refusal(*EXPORT, *INT8, "bad.npz")
    assert not Path("model.pte").exists()


def test_int4_takes_samples_too(shell, rows):
    np.savez("batch.npz", *rows)
    printed = shell(*EXPORT, "--quantize", "int4", "--calibration", "batch.npz")
    assert "Rounding weights: step 1 of 2" in printed and "2 layers in int4" in printed
