"""`rushlight export` from each kind of source, checked by running what it wrote."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import rushlight

SOURCE = """
import torch
from neighbour import WIDTH

def module():
    torch.manual_seed(0)
    return torch.nn.Linear(WIDTH, 3).eval()

x = torch.ones(2, WIDTH)
def plain(): return module(), (x,)
def bare(): return module(), x
def keywords(): return module(), {"input": x}
def dynamic(): return module(), [x], ({0: torch.export.Dim("n", min=1, max=9)},)
def program(): return torch.export.export(module(), (x,))
def methods(): return {"only": program()}
def no_inputs(): return module()
def fails(): return 1 / 0
def training(): return torch.nn.Sequential(module(), torch.nn.Dropout()).train(), (x,)
def wrong_shape(): return module(), (torch.ones(2, 7),)

class Branches(torch.nn.Module):
    def forward(self, x): return x + 1 if x.sum() > 0 else x
def branches(): return Branches(), (x,)

class Unsupported(torch.nn.Module):
    def forward(self, x): return torch.linalg.eigvals(x @ x.T)
def unsupported(): return Unsupported(), (x,)
"""


@pytest.fixture(autouse=True)
def source_file(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "net.py").write_text(SOURCE)
    (tmp_path / "models" / "neighbour.py").write_text("WIDTH = 4")
    (tmp_path / "models" / "broken.py").write_text("import absent_package")


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 3).eval()


def assert_runs_as(shell, expected, **inputs):
    np.savez("in.npz", **{name: np.asarray(x) for name, x in inputs.items()})
    shell("run", "m.pte", "in.npz", "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["output"], expected.detach(), atol=1e-4)


@pytest.mark.parametrize("function", ["plain", "bare", "keywords", "dynamic", "program", "methods"])
def test_from_a_function(shell, function):
    lines = shell("export", f"models/net.py:{function}", "-o", "m.pte").splitlines()
    assert lines[0].startswith("Loading") and lines[-1].startswith("Wrote m.pte") and lines[3:]
    x = torch.randn(7 if function == "dynamic" else 2, 4)
    assert_runs_as(shell, linear()(x), input=x)


def test_from_an_archive_with_external_weights(shell):
    x = torch.randn(2, 4)
    torch.export.save(torch.export.export(linear(), (x,)), "m.pt2")
    shell("export", "m.pt2", "-o", "m.pte", "--external-weights")
    assert shell.json("inspect", "m.pte")["bytes"]["external_weights"] == 4 * 15
    assert_runs_as(shell, linear()(x), input=x)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("absent.py:f", "absent.py: there is no such file"),
        ("absent.pt2", "absent.pt2: there is no such file"),
        ("junk.pt2", "torch.export.save"),
        ("weights.pth", "file.py:function"),
        ("models", "Hugging Face model or folder models"),
        ("models/net.py", "net.py:build"),
        ("models/net.py:absent", "no function named 'absent'"),
        ("models/net.py:no_inputs", "returned a Linear"),
        ("models/net.py:fails", "net.py:17: ZeroDivisionError"),
        ("models/broken.py:f", "broken.py:1: ModuleNotFoundError"),
        ("models/net.py:training", "eval()"),
        ("models/net.py:wrong_shape", "7"),
        ("models/net.py:branches", "net.py"),
        ("models/net.py:unsupported", "linalg_eig"),
    ],
)
def test_a_failed_export_names_its_cause_and_loses_nothing(shell, source, cause):
    for name in ("m.pte", "junk.pt2", "weights.pth"):
        Path(name).write_text("before")
    listing = sorted(Path().iterdir())
    assert cause in shell.refusal("export", source, "-o", "m.pte")
    assert Path("m.pte").read_text() == "before" and sorted(Path().iterdir()) == listing


def test_verbose_shows_the_traceback(shell):
    outcome = shell.outcome("export", "models/net.py:fails", "-o", "m.pte", "-v")
    assert outcome.status == 1 and "return 1 / 0" in outcome.err


@pytest.mark.parametrize(
    ("output", "cause"), [("absent/m.pte", "no folder absent"), ("models/net.py", "end in .pte")]
)
def test_a_bad_destination_is_refused_first(shell, output, cause):
    assert cause in shell.refusal("export", "models/net.py:fails", "-o", output)


@pytest.mark.parametrize("package", ["torch", "transformers"])
def test_a_missing_extra_names_the_install_command(shell, monkeypatch, package):
    for name in [name for name in sys.modules if name.startswith("rushlight.sources")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(rushlight, "sources", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    message = shell.refusal("export", "models", "-o", "m.pte")
    assert f"needs {package}" in message and 'pip install ".[export]"' in message


def test_an_image_classifier_labels_a_photograph(shell, cat):
    torch.manual_seed(0)
    names = dict(enumerate(["cat", "dog", "eel"]))
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], id2label=names
    )
    model = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    for part in (model, processor):
        part.save_pretrained("folder")
    cat.save("cat.png")
    shell("export", "folder", "-o", "m.pte")

    expected = model(**processor(cat, return_tensors="pt")).logits[0].softmax(0)
    assert shell.json("run", "m.pte", "cat.png")["predictions"] == [
        {"label": names[i], "probability": pytest.approx(expected[i].item(), abs=1e-5)}
        for i in expected.argsort(descending=True).tolist()
    ]


def save_bert(kind, **settings):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "small", "light"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=24,
        max_position_embeddings=20,
        initializer_range=0.3,
        **settings,
    )
    model = getattr(transformers, kind)(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained("folder")
    return model, tokenizer


@pytest.mark.parametrize(
    "kind", ["BertModel", "BertForSequenceClassification", "BertForTokenClassification"]
)
def test_a_text_model_takes_any_length(shell, kind):
    model, tokenizer = save_bert(kind)
    shell("export", "folder", "-o", "m.pte")
    assert "int64[1, 1..20]" in shell("inspect", "m.pte")
    for tokens in (
        tokenizer("a", add_special_tokens=False, return_tensors="pt"),
        tokenizer("a small", "light", return_tensors="pt"),
        tokenizer("a small light", padding="max_length", max_length=20, return_tensors="pt"),
    ):
        assert_runs_as(shell, model(**tokens)[0], **tokens)
    assert ("LABEL_1" in shell("run", "m.pte", "in.npz")) == ("Sequence" in kind)


@pytest.mark.parametrize(
    ("kind", "settings"), [("BertForQuestionAnswering", {}), ("BertModel", {"is_decoder": True})]
)
def test_other_kinds_are_refused_with_the_way_forward(shell, kind, settings):
    save_bert(kind, **settings)
    message = shell.refusal("export", "folder", "-o", "m.pte")
    assert kind in message and "file.py:function" in message


def test_missing_weights_are_not_made_up(shell):
    model, _ = save_bert("BertModel")
    model.config.architectures = ["BertForSequenceClassification"]
    model.config.save_pretrained("folder")
    assert "classifier.bias" in shell.refusal("export", "folder", "-o", "m.pte")
