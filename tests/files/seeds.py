"""The small programs that the fuzzer starts from. Run this file to export `seeds.tar.xz` again."""

import io
import tarfile
import tempfile
from pathlib import Path

import torch
from oracle import Function
from torch import nn
from torch.export import Dim
from torch.nn import functional as f

import rushlight

aten = torch.ops.aten
N = Dim("n", min=2, max=6)
V, M, S, P = torch.randn(5), torch.randn(3, 4), torch.randn(3, 3), torch.randn(1, 2, 4, 4)
IDS, ONE, PICKS = torch.tensor([0, 2, 1]), torch.tensor([1]), torch.zeros(3, 4, dtype=torch.long)
CHANNELS, MASK, Z = torch.ones(2), M > 0, torch.randn(4, dtype=torch.cfloat)

OPERATORS = {
    "add": (lambda a, b: torch.add(a, b, alpha=2), M, M[0]),
    "divide": (lambda a, b: torch.div(a, b, rounding_mode="floor"), IDS, IDS + 1),
    "power": (lambda x: x**2.5, V),
    "exp": (torch.exp, V),
    "clamp": (lambda x: x.clamp(-1, 1), V),
    "gelu": (f.gelu, V),
    "elu": (aten.elu, V),
    "shift": (lambda x: x << 2, IDS),
    "compare": (lambda x: x > 1, V),
    "where": (torch.where, MASK, M, M + 1),
    "convert": (lambda x: x.half(), V),
    "polygamma": (lambda x: torch.polygamma(2, x), V),
    "legendre": (lambda x: torch.special.legendre_polynomial_p(x, 3), V),
    "gcd": (torch.gcd, IDS, IDS + 1),
    "view": (lambda x: x.view(2, -1), M),
    "permute": (lambda x: x.permute(0, 2, 3, 1), P),
    "expand": (lambda x: x.expand(2, 3, 4).sum(0), M),
    "squeeze": (lambda x: x.squeeze(0).unsqueeze(1), P),
    "select": (lambda x: x[1], M),
    "slice": (lambda x: x[:, 1::2], M),
    "split": (lambda x: x.split([1, 3], 1), M),
    "repeat": (lambda x: x.repeat(2, 1), M),
    "flip": (lambda x: x.flip(1), M),
    "strided": (lambda x: x.as_strided((2, 2), (3, 1), 1), M),
    "diagonal": (lambda x: x.diagonal(1), M),
    "unfold": (lambda x: x.unfold(0, 2, 2), V),
    "fold": (lambda x: f.fold(x, (3, 3), 2), P[0, 0]),
    "cat": (lambda a, b: torch.cat([a, b], 1), M, S),
    "pad": (lambda x: f.pad(x, (1, 2)), M),
    "reflect": (lambda x: f.pad(x, (1, 2), "reflect"), M),
    "replicate": (lambda x: f.pad(x, (1, 2, 0, 1), "replicate"), P),
    "arange": (lambda x: torch.arange(1, 11, 2) + x, V),
    "full": (lambda x: torch.full((5,), 2.0) * x, V),
    "random": (lambda x: torch.rand(5) + x, V),
    "permutation": (lambda x: torch.randperm(3) + x, IDS),
    "embedding": (f.embedding, IDS, M),
    "bag": (lambda i, t: f.embedding_bag(i, t, ONE - 1, mode="max"), IDS, M),
    "gather": (lambda x, i: x.gather(1, i), M, PICKS),
    "index": (lambda x, i: x[:, i], M, IDS),
    "index_select": (lambda x, i: x.index_select(0, i), M, IDS),
    "index_put": (lambda x, i, v: x.index_put([i], v, True), M, IDS, M[0].clone()),
    "scatter": (lambda x, i: x.scatter(1, i, 2.0), M, PICKS),
    "scatter_reduce": (lambda x, i: x.scatter_reduce(0, i, x, "amax"), M, PICKS),
    "slice_scatter": (lambda x, v: x.slice_scatter(v, 1, 0, 3), M, S),
    "select_scatter": (lambda x, v: x.select_scatter(v, 0, 1), M, M[0].clone()),
    "nonzero": (torch.nonzero, MASK),
    "masked_scatter": (torch.masked_scatter, M, MASK, M + 1),
    "interleave": (lambda x: torch.repeat_interleave(x, output_size=3), IDS),
    "interleave_fixed": (lambda x: torch.repeat_interleave(IDS, output_size=3) + x, IDS + 1),
    "sum": (lambda x: x.sum(1, keepdim=True), M),
    "mean": (lambda x: x.mean((2, 3)), P),
    "variance": (lambda x: x.var(0), M),
    "max": (lambda x: x.max(1), M),
    "argmin": (torch.argmin, M),
    "any": (lambda x: x.any(0), MASK),
    "cumsum": (lambda x: x.cumsum(0), M),
    "topk": (lambda x: x.topk(2), V),
    "search": (torch.searchsorted, V.sort().values, M),
    "softmax": (lambda x: x.softmax(-1), M),
    "layer_norm": (lambda x, w: f.layer_norm(x, [4], w), M, M[0].clone()),
    "group_norm": (lambda x: f.group_norm(x, 2), P),
    "batch_norm": (lambda x, c: f.batch_norm(x, c, c), P, CHANNELS),
    "mm": (torch.mm, S, M),
    "bmm": (lambda x: torch.bmm(x, x), P[0]),
    "linear": (nn.Linear(4, 2), M),
    "convolution": (nn.Conv2d(2, 2, 2, 2, 1), P),
    "depthwise": (nn.Conv1d(3, 3, 2, dilation=2, groups=3), M[None]),
    "transposed": (nn.ConvTranspose1d(3, 1, 2, 2), M[None]),
    "max_pool": (lambda x: f.max_pool2d(x, 2, 2, 1), P),
    "average_pool": (lambda x: f.avg_pool2d(x, 2, 1, ceil_mode=True), P),
    "adaptive_pool": (lambda x: f.adaptive_avg_pool2d(x, 3), P),
    "nearest": (lambda x: f.interpolate(x, scale_factor=1.5), P),
    "bilinear": (lambda x: f.interpolate(x, (3, 5), mode="bilinear"), P),
    "antialias": (lambda x: f.interpolate(x, (4, 2), mode="bilinear", antialias=True), P),
    "grid": (lambda x, g: f.grid_sample(x, g, "nearest", "zeros", False), P, P[..., :2].clone()),
    "distances": (lambda x: torch.cdist(x, x, 1), M),
    "pairs": (torch.pdist, M),
    "complex": (lambda z: (z * 2j).abs(), Z),
    "fourier": (torch.fft.rfft, M[0].clone()),
    "cholesky": (torch.linalg.cholesky_ex, S),
    "lu": (torch.linalg.lu_factor_ex, M),
    "lu_unpack": (torch.lu_unpack, S, IDS.int() + 1),
    "triangular": (lambda a, b: torch.linalg.solve_triangular(a, b, upper=False), S, M),
    "matrix_exp": (torch.linalg.matrix_exp, S),
    "pool_gradient": (
        lambda g, x: aten.avg_pool2d_backward(g, x, [2, 2], [2, 2], [0, 0], False, True, None),
        P[..., :2, :2].clone(),
        P,
    ),
}


def window(x, at):
    start = at.item()
    torch._check(start >= 0)
    torch._check(start <= 3)
    return x.narrow(0, start, 2)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(5))

    def forward(self, x):
        return self.total.add_(x) * 2


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(6, 4))

    def forward(self, x, at):
        return self.rows.index_copy_(0, at, x).sum(0)


class Nested(nn.Module):
    def forward(self, given, scale):
        return {"sum": given["a"] + given["b"][0] * scale, "rest": [given["a"]]}


STRUCTURES = {
    "cond": (lambda p, x: torch.cond(p, torch.neg, torch.abs, (x,)), torch.tensor(True), V),
    "while": (lambda n: torch.while_loop(lambda i: i < 4, lambda i: (i + 1,), (n,)), ONE[0]),
    "map": (lambda x: torch._higher_order_ops.map(torch.neg, x), M),
    "window": (window, V, ONE),
    "mutation": (lambda x: x.mul_(2), V.clone()),
    "state": (Counter(), V),
    "cache": (Cache(), M, IDS),
    "nested": (Nested(), {"a": V, "b": [V + 1]}, 2),
}
DYNAMIC = {
    "view": lambda x: x.reshape(x.shape[0] * 2, 2),
    "slice": lambda x: x[:, 1:][: x.shape[0] * 2],
    "cat": lambda x: torch.cat([x, x]),
    "arange": lambda x: torch.arange(x.shape[0] // 2 + 1),
    "cond": lambda x: torch.cond(x.shape[0] > 3, lambda y: y[:2] + 1, lambda y: y * 2, (x,)),
    "attention": lambda x: (x @ x.T).softmax(-1) @ x,
}
XNNPACK = {
    "linear": (nn.Sequential(nn.Linear(4, 2), nn.ReLU()), M),
    "convolution": (nn.Conv2d(2, 2, 2, 2, 1), P),
    "transposed": (nn.ConvTranspose2d(2, 1, 2, 2), P),
    "pool": (lambda x: f.max_pool2d(x, 2), P),
    "average": (lambda x: f.avg_pool2d(x, 2, count_include_pad=False), P),
    "resize": (lambda x: f.interpolate(x, (3, 5), mode="bilinear"), P),
    "views": (lambda x: f.pad(x[:, 1:], (1, 0)).permute(1, 0), M),
    "cat": (lambda x: torch.cat([x, x * x]).softmax(-1), M),
}
QUANTIZED = {
    "int8": (nn.Linear(4, 2), M),
    "int8-dynamic": (nn.Linear(4, 2), M),
    "int4": (nn.Linear(32, 2), torch.randn(1, 32)),
}


def export(model, *inputs, **options):
    model = model if isinstance(model, nn.Module) else Function(model)
    return rushlight.export(model.eval(), inputs, **options)


def programs():
    for name, case in (OPERATORS | STRUCTURES).items():
        yield name, export(*case)
    for name, function in DYNAMIC.items():
        yield f"dynamic_{name}", export(function, M, dynamic_shapes=(({0: N},),))
    for name, case in XNNPACK.items():
        yield f"xnnpack_{name}", export(*case, backend="xnnpack")
    for mode, (model, x) in QUANTIZED.items():
        options = {"quantize": mode, "calibration": [(x,)] if mode == "int8" else None}
        yield mode, export(model, x, **options)
        yield f"xnnpack_{mode}", export(model, x, backend="xnnpack", **options)
    yield "external", export(nn.Linear(4, 2), M, properties={"labels": ["a", "b"]})
    yield "external_xnnpack", export(nn.Linear(4, 2), M, backend="xnnpack")


if __name__ == "__main__":
    archive = Path(__file__).with_name("seeds.tar.xz")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(archive, "w:xz") as tar:
        for name, program in programs():
            program.save(Path(folder, f"{name}.pte"), name.startswith("external"))
        for path in sorted(Path(folder).iterdir()):
            entry = tarfile.TarInfo(path.name)
            entry.size = path.stat().st_size
            tar.addfile(entry, io.BytesIO(path.read_bytes()))
