"""`run`, `bench` and `inspect`."""

import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import rushlight
from rushlight.cli.main import commands
from rushlight.cli.run import name_results

HOSTILE = "[bold red]x[/nothing] :cat: \x1b]0;title\x07\x9b2J\r\n\u202e"
SPELLED_OUT = r"[bold red]x[/nothing] :cat: \x1b]0;title\x07\x9b2J\r\n\u202e"
X = np.arange(12, dtype=np.float32).reshape(3, 4)
Y = np.array([1, 2, 4, 0], np.float32)


class Pair(torch.nn.Module):
    def forward(self, x, factor, y):
        return {"file": x * factor - y, "ratio": x / y}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    rows = {0: torch.export.Dim("rows", min=2, max=6)}
    pair = rushlight.export(Pair(), (x, 3, y), dynamic_shapes=(rows, None, None))
    pair.save(folder / "pair.pte")
    linear = torch.nn.Linear(4, 5).eval()
    rushlight.export(linear, (x,)).save(folder / "linear.pte", external_weights=True)
    methods = {HOSTILE: torch.nn.ReLU(), "tanh": torch.nn.Tanh()}
    programs = {name: torch.export.export(module, (y,)) for name, module in methods.items()}
    labels = {"labels": ["a", "b", HOSTILE, "d"]}
    rushlight.export(programs, properties=labels).save(folder / "labelled.pte")
    return folder


@pytest.fixture
def shell(shell, models):
    for path in models.iterdir():
        Path(path.name).write_bytes(path.read_bytes())
    np.save("x.npy", X)
    np.save("y.npy", Y)
    return shell


def test_inputs_go_by_name_or_in_order(shell):
    np.savez("named.npz", y=Y, x=X)
    np.savez("first.npz", x=X)
    np.savez_compressed("unnamed.npz", X, Y)
    np.save("foreign.npy", np.asfortranarray(X).astype(">f4"))
    for inputs in (
        "x.npy y.npy",
        "named.npz",
        "unnamed.npz",
        "y.npy first.npz",
        "foreign.npy y.npy",
    ):
        out = shell("run", "pair.pte", *inputs.split(), "-o", "out.npz", "--threads", 2)
        assert out.startswith("file: float32[3, 4] [-1.")
        with np.load("out.npz") as results:
            assert list(results) == ["file", "ratio"]
            np.testing.assert_array_equal(results["file"], X * 3 - Y)


class Nested(torch.nn.Module):
    def forward(self, pair, *, named):
        return pair[0] - pair[1] * named["y"]


def test_nested_inputs_are_given_flat(shell):
    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    rushlight.export(Nested(), ((x, x.clone()),), {"named": {"y": y}}).save("nested.pte")
    (result,) = shell.json("run", "nested.pte", "x.npy", "x.npy", "y.npy")["outputs"]
    assert result["values"] == (X - X * Y).tolist()
    assert "median" in shell("bench", "nested.pte", "--seconds", 0)


def test_json_is_strict(shell):
    ratio = shell.json("run", "pair.pte", "x.npy", "y.npy")["outputs"][1]
    assert (ratio["name"], ratio["dtype"], ratio["shape"]) == ("ratio", "float32", [3, 4])
    assert ratio["values"][0] == [0, 0.5, 0.5, None]


def test_results_get_safe_distinct_names_and_portable_types():

    assert list(name_results(X)) == ["output"]
    assert list(name_results({"a": X, "b": (X, None, 2)})) == ["a", "b_0", "b_2"]
    for result in ((X, Y), {"../a": X, "b": Y}, {"a_0": X, "a": [Y]}):
        assert list(name_results(result)) == ["output_0", "output_1"]
    widened = name_results(X.astype(ml_dtypes.bfloat16))["output"]
    np.testing.assert_array_equal(widened, X, strict=True)


def test_weights_from_another_file(shell):
    expected = shell("run", "linear.pte", "x.npy")
    Path("elsewhere").mkdir()
    Path("linear.ptd").rename("elsewhere/w.ptd")
    assert ".ptd" in shell.refusal("run", "linear.pte", "x.npy")
    assert shell("run", "linear.pte", "x.npy", "--data", "elsewhere/w.ptd") == expected


def test_text_from_a_model_stays_text(shell):
    for text in (
        shell("run", "labelled.pte", "y.npy", "--method", "tanh"),
        shell("bench", "labelled.pte", "--method", HOSTILE, "--seconds", 0),
        shell("inspect", "labelled.pte"),
        shell.refusal("run", "labelled.pte", "y.npy"),
    ):
        assert SPELLED_OUT[:48] in text
        assert text.replace("\n", "").isprintable()
    best = shell.json("run", "labelled.pte", "y.npy", "--method", "tanh")["predictions"][0]
    assert best["label"] == HOSTILE


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.pte x.npy", "absent.pte"),
        ("cut.pte x.npy", "cut.pte"),
        ("x.npy x.npy", "x.npy"),
        ("linear.pte absent.npy", "absent.npy: No such file"),
        ("linear.pte cut.npy", "cut.npy is cut short"),
        ("linear.pte text.npz", "text.npz is cut short, or holds something other"),
        ("linear.pte photo.jpg", "no preprocessing"),
        ("linear.pte y.npy", "4"),
        ("linear.pte double.npy", "float64"),
        ("linear.pte", "takes 1 (input)"),
        ("linear.pte x.npy x.npy", "takes 1 (input)"),
        ("linear.pte named.npz", "no input named 'x'"),
        ("pair.pte named.npz named.npz", "'x' is given twice"),
        ("linear.pte x.npy --method backward", "one of: forward"),
        ("pair.pte named.npz y.npy -o named.npz", "also an input"),
        ("linear.pte x.npy -o linear.pte", "must end in .npz"),
        ("linear.pte x.npy -o absent/out.npz", "no folder absent"),
        pytest.param(f"linear.pte x.npy -o {'a' * 300}.npz", "too long", id="long name"),
    ],
)
def test_mistakes_take_one_line_and_change_no_file(shell, arguments, cause):
    Path("cut.pte").write_bytes(Path("pair.pte").read_bytes()[:-9])
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-9])
    np.save("double.npy", X.astype(np.float64))
    np.savez("named.npz", x=X)
    with zipfile.ZipFile("text.npz", "w") as archive:
        archive.writestr("input", "hello")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cause in shell.refusal("run", *arguments.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "arguments", ["run", "walk", "bench m --threads 0", "bench m --seconds -1", "export m"]
)
def test_wrong_arguments_exit_with_2(shell, arguments):
    assert "--help" in shell.refusal(*arguments.split(), status=2)


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_pickles_are_never_loaded(shell):
    Path("bare.npy").write_bytes(pickle.dumps(Touch()))
    np.save("object.npy", np.array([Touch()]))
    np.savez("object.npz", np.array([Touch()]))
    for name in ("bare.npy", "object.npy", "object.npz"):
        assert "pickles are never loaded" in shell.refusal("run", "linear.pte", name)
    assert not Path("unpickled").exists()


def test_bench(shell):
    report = shell.json("bench", "linear.pte", "--threads", 1, "--seconds", 0)
    assert (report["method"], report["threads"], report["calls"]) == ("forward", 1, 5)
    assert report["flops"] * report["seconds"]["median"] == pytest.approx(2 * 3 * 4 * 5)
    assert shell.json("bench", "pair.pte", "x.npy", "y.npy", "--seconds", 0)["flops"] is None
    assert "median" in shell("bench", "pair.pte", "--seconds", 0)


def test_inspect(shell):
    (method,) = shell.json("inspect", "pair.pte")["methods"]
    x, factor, _ = method["inputs"]
    assert (x["name"], x["dtype"], x["minimum"], x["shape"]) == ("x", "float32", [2, 4], [6, 4])
    assert factor == {"name": "factor", "type": "int", "value": "3"}
    assert method["operators"]["aten::div.out"] == 1
    text = shell("inspect", "pair.pte")
    assert "float32[2..6, 4]" in text and "float32[6, 4] at most" in text and "int = 3" in text


def test_inspect_reads_executorchs_delegated_program(shell):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(torch.nn.Linear(4, 5), (torch.ones(3, 4),))
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    Path("stock.pte").write_bytes(edge.to_executorch().buffer)
    summary = shell.json("inspect", "stock.pte")
    assert summary["methods"][0]["delegates"] == {"XnnpackBackend": 1}
    assert summary["bytes"]["named_data"] == 4 * 25
    assert "float32[3, 4]" in shell("inspect", "stock.pte")


@pytest.mark.parametrize("command", commands.commands)
def test_help_has_examples(shell, command):
    description, options = shell(command, "--help").split("Options:")
    assert f"  rushlight {command} " in description.partition("Examples:")[2]
    assert "--json" in options


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        ("--help", {"torch", "numpy", "rich"}),
        ("run linear.pte x.npy", {"torch", "rich", "PIL"}),
        ("bench linear.pte --seconds 0", {"torch"}),
        ("inspect linear.pte", {"torch", "llvmlite"}),
    ],
)
def test_commands_import_only_what_they_need(shell, arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "rushlight", *arguments.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in imported and not imported & unwanted
