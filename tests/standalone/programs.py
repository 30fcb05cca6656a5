"""Small models that between them use every kind of kernel and every part of the interface."""

from functools import cache

import torch
from language_models import model_of, tokenizer_of
from torch import nn
from torch.export import Dim

import rushlight


class Method(nn.Module):
    def __init__(self, function, owner):
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, *inputs):
        return self.function(self.owner, *inputs)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 10, 3, padding=1), nn.Conv2d(10, 10, 3, groups=10)
        self.table, self.project = nn.Embedding(20, 10), nn.Linear(10, 10)

    def forward(self, picture, ids):
        features = self.depthwise(self.stem(picture).relu()).flatten(2).transpose(1, 2)
        words = self.table(ids)[None]
        mixed = nn.functional.scaled_dot_product_attention(self.project(words), features, features)
        chosen = torch.cond(ids.sum() > 5, lambda x: x.tanh(), lambda x: x.sigmoid(), (mixed,))
        return {
            "chosen": nn.functional.layer_norm(chosen, (10,)),
            "order": features[0, :, 0].argsort(),
            "halves": (ids // 3).to(torch.float16),
            "large": (ids > 9).nonzero(),
        }


class Rare(nn.Module):
    """Calls libm, and what else a platform may lack."""

    def forward(self, x):
        wide = x.double()
        return (
            (x * 1e6).sin() + x.abs().pow(x) + x.lgamma() + x.fmod(0.3) + (x * 9).round(),
            wide.exp() + wide.erf() + wide.atan2(wide + 1) + wide.floor(),
            torch.complex(x, -x).exp() + torch.complex(x, x + 1).sqrt() ** torch.complex(-x, x / 2),
            (wide * 1e15).long() // 1_000_003,
        )


class Offset(nn.Module):
    """A product of constants, which is computed while building, whatever the target."""

    def __init__(self):
        super().__init__()
        self.query, self.project = nn.Parameter(torch.randn(1, 16)), nn.Linear(16, 5)

    def forward(self, x):
        return x + self.project(self.query)


def _mixture():
    inputs = torch.randn(1, 3, 20, 20), torch.tensor([3, 19, 0, 12, 7, 1, 10])
    shapes = None, {0: Dim("words", min=1, max=7)}
    return rushlight.export(Mixture().eval(), inputs, dynamic_shapes=shapes), inputs


def _int8():
    layers = [nn.Conv2d(3, 12, 3, 2), nn.ReLU(), nn.Conv2d(12, 12, 3, padding=1, groups=12)]
    layers += [nn.Conv2d(12, 20, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(20, 5)]
    inputs = (torch.randn(1, 3, 21, 21),)
    module = nn.Sequential(*layers, Offset()).eval()
    return rushlight.export(module, inputs, quantize="int8", calibration=[inputs]), inputs


def _int4():
    module, inputs = nn.Sequential(nn.Linear(64, 32), nn.GELU()).eval(), (torch.randn(3, 64),)
    return rushlight.export(module, inputs, quantize="int4"), inputs


def _shortcuts():
    """Large enough for Winograd's method, fusion groups and the skipping of zeros."""
    layers = [nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 96, 1), nn.ReLU6()]
    layers += [nn.Conv2d(96, 96, 3, 2, groups=96), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    layers += [nn.Linear(96, 256), nn.ReLU(), nn.Linear(256, 256)]
    inputs = (torch.randn(1, 16, 62, 58),)
    return rushlight.export(nn.Sequential(*layers).eval(), inputs), inputs


def _language():
    """Attention over a float16 cache that is written in place."""
    program = rushlight.llm.export(model_of("llama"), tokenizer_of(), 8, quantize="int8")
    return program, (torch.arange(8)[None] * 7, torch.tensor([0]), torch.arange(8))


def _rare():
    inputs = (torch.randn(9),)
    return rushlight.export(Rare(), inputs), inputs


def _ledger():
    """The model that contract.c and contract.mjs know."""
    owner = nn.Module()
    owner.register_buffer("total", torch.tensor([5.0, 6.0]))
    owner.table = nn.Embedding.from_pretrained(torch.arange(8.0).reshape(4, 2))
    owner.wide = nn.Linear(256, 256)
    methods = {
        "add": (lambda m, x: m.total.add_(x) * 1, torch.ones(2)),
        "look": (lambda m, ids: m.table(ids) + m.total, torch.tensor([0, 1, 2])),
        "twice": (lambda m, x: x.mul_(2).sum(), torch.ones(3)),
        "noise": (lambda m, x: x + torch.rand(2), torch.ones(2)),
        "wide": (lambda m, x: m.wide(x), torch.ones(64, 256)),
    }
    shapes = {"look": (({0: Dim("count", min=1, max=6)},),)}
    programs = {
        name: torch.export.export(Method(function, owner), (x,), dynamic_shapes=shapes.get(name))
        for name, (function, x) in methods.items()
    }
    return rushlight.export(programs), ()


@cache
def _exported(name):
    torch.manual_seed(0)
    program, inputs = globals()[f"_{name}"]()
    return program.buffer, [x.numpy() for x in inputs]


def saved(name, folder):
    """The file's path, and inputs at their greatest shapes."""
    contents, inputs = _exported(name)
    (folder / f"{name}.pte").write_bytes(contents)
    return folder / f"{name}.pte", inputs
