"""`inspect --html`."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from browser import visit
from torch import nn

import rushlight

HOSTILE = "<img src=x onerror=alert(1)></script><!--<b>{{ 7*7 }}&amp;"
X = torch.randn(3, 8)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.ModuleDict({HOSTILE: nn.Linear(8, 8)})

    def forward(self, x):
        return x + self.inner[HOSTILE](x).relu()


class Tower(nn.Module):
    def __init__(self, height):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(height)))
        self.register_buffer("total", torch.zeros(24))

    def forward(self, x):
        y = self.blocks(x).view(-1)
        self.total.add_(y)
        return y.tanh()


class Doubling(nn.Module):
    def forward(self, x):
        step = x.sin().abs() + 1
        return torch.while_loop(lambda y: y.sum() < 99, lambda y: ((y + step) * 2,), (x.abs(),))


def drawn(shell, module, **options):
    rushlight.export(module.eval(), (X,), **options).save("model.pte")
    assert shell("inspect", "model.pte", "--html", "page.html") == "Wrote page.html\n"
    text = Path("page.html").read_text("utf-8")
    (method,) = json.loads(re.search(r'application/json">(.*?)</script>', text)[1])["methods"]
    return method


def test_the_page_works_in_chromium_and_names_stay_text(shell, tmp_path):
    methods = {"forward": Tower(12), HOSTILE: Block()}
    programs = {name: torch.export.export(module, (X,)) for name, module in methods.items()}
    rushlight.export(programs, properties={HOSTILE: "</td>"}).save("<b>é.pte")
    shell("inspect", tmp_path / "<b>é.pte", "--html", "page.html")
    shutil.copy(Path(__file__).with_name("page_driver.html"), tmp_path)
    seen = visit(tmp_path, "page_driver.html")

    assert "error" not in seen
    assert (seen["title"], set(seen["methods"])) == ("<b>é.pte", set(methods))
    assert seen["cells"][-2:] == [HOSTILE, '"</td>"']
    assert (seen["markup"], seen["fetched"]) == (2, 0)  # the page's own two scripts
    rows = ["x", "blocks", *map(str, range(12)), "add", "store state", "tanh", "output_0"]
    assert seen["closed"] == seen["closedAgain"] == rows
    assert seen["opened"] == [*rows[:5], f"inner.{HOSTILE}", "relu", "add", *rows[5:]]
    assert seen["marked"] == 4
    assert f"blocks.11.inner.{HOSTILE}: 288 B, 8.1%" in seen["tiles"]
    assert seen["found"] == [f"blocks.11.inner.{HOSTILE}"]
    assert {"float32[8] weight", "float32[3, 8]"} < set(seen["details"])
    whole, zoomed = seen["times"]
    assert [zoomed[0], zoomed[4]] == whole[1:3]
    assert seen["other"][-4:] == ["addmm", "relu", "add", "output_0"]
    assert seen["edges"] == 6


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (Tower(2), {}),
        (Tower(2), {"backend": "xnnpack"}),
        (Tower(2), {"quantize": "int8-dynamic"}),
        (Doubling(), {}),
    ],
)
def test_the_plan_fits_its_arenas_and_sources_come_first(shell, module, options):
    method = drawn(shell, module, **options)
    assert method["blocks"]
    for block in method["blocks"]:
        assert block["offset"] + block["size"] <= method["arenas"][block["arena"]]
    for a, b in itertools.combinations(method["blocks"], 2):
        together = a["arena"] == b["arena"] and a["first"] <= b["last"] and b["first"] <= a["last"]
        apart = a["offset"] + a["size"] <= b["offset"] or b["offset"] + b["size"] <= a["offset"]
        assert apart or not together
    for row, number in enumerate(method["order"]):
        assert set(method["steps"][number]["sources"]) <= set(method["order"][:row])
    sizes = shell.json("inspect", "model.pte")["bytes"]
    assert sum(step["weight_bytes"] for step in method["steps"]) == sum([*sizes.values()][1:])


def test_a_delegate_lists_its_operators_and_state_lasts(shell):
    method = drawn(shell, Tower(1), backend="xnnpack")
    assert method["steps"][1]["contents"]["FullyConnected"] == 1
    (state,) = (block for block in method["blocks"] if block["step"] is None)
    assert (state["size"], state["first"], state["last"]) == (96, 0, method["length"])


def test_the_page_never_replaces_a_model(shell):
    drawn(shell, nn.ReLU())
    assert "must end in .html" in shell.refusal("inspect", "model.pte", "--html", "model.pte")
