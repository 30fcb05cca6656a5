"""Operators as other exporters write them, on varying sizes, and on bad data."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import Function, assert_matches, check
from torch.export import Dim

import rushlight
from rushlight.errors import ExecutionError
from rushlight.exir import EdgeCompileConfig, to_edge

aten = torch.ops.aten
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def check_whole(function, *inputs, tolerance=None):
    """With every operator kept as it was called, and not decomposed."""
    program = torch.export.export(Function(function), inputs)
    called = {n.target for n in program.graph.nodes if isinstance(n.target, torch._ops.OpOverload)}
    kept = [each for each in called if not each.is_view and each is not aten.to.dtype]
    config = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=kept)
    model = rushlight.load(to_edge(program, compile_config=config).to_executorch().buffer)
    assert_matches(model(*inputs), function(*inputs), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
def test_rearrangements(dtype):
    def each(x, empty):
        return (
            aten.diagonal_copy(x, -1, 3, 1),
            aten.diagonal_copy(x, 9, 0, 1),
            aten.tril(x, -1),
            aten.unfold_copy(x, 2, 3, 2),
            aten.split_copy(x, 4, 2),
            aten.unbind_copy(x, 0),
            aten.roll(x, [-7, 2], [1, 3]),
            aten.roll(x, [5]),
            aten.roll(empty, [1], [0]),
            aten.pixel_shuffle(x, 2),
            aten.pixel_unshuffle(x, 2),
            aten.replication_pad1d(x[0], [5, -1]),
            aten.reflection_pad3d(x, [3, 0, -1, 2, 1, 7]),
            aten.fill(x, x[0, 0, 0, 0]),
        )

    check_whole(each, (torch.randn(2, 8, 6, 4) * 50).to(dtype), torch.zeros(0, 3, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_layers(dtype):
    def each(x, weight, bias):
        return (
            aten.glu(x, 1),
            aten.logit(x, 0.1),
            aten.var_mean.correction(x, [0, 2], correction=0, keepdim=True),
            aten.col2im(x.view(2, 8, 15), [6, 5], [2, 2], [1, 2], [0, 1], [2, 1]),
            aten._native_batch_norm_legit.no_stats(x, weight, bias, True, 0.1, 1e-5),
            aten.avg_pool1d(x[0], [2], [1], [1]),
            aten.adaptive_avg_pool1d(x[0], [4]),
        )

    check_whole(each, *(torch.randn(s, dtype=dtype) for s in ((2, 4, 5, 6), 4, 4)))


def test_gradients():
    def each(x, outer, weight, row, ids):
        _, *by_row = aten.native_layer_norm(x, [6], row, row, 1e-5)
        _, *by_group = aten.native_group_norm(x, weight, weight, 2, 4, 30, 2, 1e-5)
        return (
            aten.native_layer_norm_backward(outer, x, [6], *by_row, row, row, [True] * 3),
            aten.native_group_norm_backward(outer, x, *by_group, weight, 2, 4, 30, 2, [True] * 3),
            aten.embedding_dense_backward(outer, ids, 7, 2, True),
            aten.embedding_dense_backward(outer, ids, 9, -1, False),
            aten._adaptive_avg_pool2d_backward(outer, x.repeat(1, 1, 3, 1)[..., :13, :4]),
        )

    floats = (torch.randn(shape) for shape in ((2, 4, 5, 6), (2, 4, 5, 6), 4, 6))
    check_whole(each, *floats, torch.randint(7, (2, 4, 5)))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.uint8, torch.bool])
def test_sorting_is_stable_and_puts_nan_last(dtype):
    x = torch.randint(-3, 4, (3, 301)).to(dtype)
    if dtype.is_floating_point:
        x[:, 5:300:40] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf] + [-0.0] * 4)
    check(lambda x: (x.sort(stable=True), x.sort(dim=1, descending=True, stable=True)), x)


def test_pictures_of_any_size():
    def each(x, grid):
        return (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, scale_factor=1.5),
            F.interpolate(x, (7, 9)),
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.interpolate(x, (5, 4), mode="bilinear", align_corners=True),
            F.interpolate(x, (3, 4), mode="bicubic", antialias=True),
            F.pad(x, (2, 1, 0, 3), "reflect"),
            F.pad(x, (2, 1, 0, 3), "replicate"),
            F.grid_sample(x, grid, padding_mode="reflection", align_corners=False),
            F.adaptive_max_pool2d(x, (2, 3), return_indices=True),
        )

    grid = torch.randn(1, 3, 4, 2)
    sizes = {2: Dim("height", min=6, max=20), 3: Dim("width", min=6, max=20)}
    others = [(torch.randn(1, 17, *size), grid) for size in ((6, 20), (19, 7))]
    check(each, torch.randn(1, 17, 9, 11), grid, dynamic=(sizes, None), also=others)


def test_rows_of_any_length():
    def each(x):
        return (
            x.sort(0),
            x.topk(2, 0),
            x.cummax(0),
            x.median(0),
            torch.cdist(x, x, 1),
            torch.searchsorted(x[:, 0].sort().values, x),
            x.masked_scatter(x > 0, -x),
            x.scatter_reduce(0, (x > 0).long(), x, "amax", include_self=False),
        )

    others = [(torch.randn(n, 3),) for n in (3, 40)]
    check(each, torch.randn(7, 3), dynamic=({0: Dim("n", min=3, max=40)},), also=others)


def test_masks_that_select_some_all_or_nothing():
    def each(x):
        rows, changed = x[x[:, 0] > 0], x.clone()
        changed[x > 0] = x[x > 0] * 2
        changed[x[:, 1] < 0] = 5
        order = rows[:, 1].argsort()
        return x.nonzero(), (x > 0).nonzero(), x.masked_select(x > 0), rows[order], changed

    x = torch.randn(9, 4)
    check(each, x, also=[(x.abs(),), (-x.abs(),), (x * 0,)])


def test_repeats_are_checked():
    good = torch.tensor([2, 0, 3])
    model = check(lambda n: torch.repeat_interleave(n, output_size=5), good)
    for bad in ([2, 2, 2], [6, -1, 0], [2**63 - 1, 2**63 - 1, 7]):
        with pytest.raises(ExecutionError, match="repeat"):
            model(torch.tensor(bad))
    assert_matches(model(good), torch.tensor([0, 0, 2, 2, 2]))


@pytest.mark.parametrize(
    ("function", "cause"),
    [(torch.linalg.cholesky, "not positive definite"), (torch.linalg.inv, "singular")],
)
def test_a_matrix_that_cannot_be_factored_is_an_error(function, cause):
    model = check(function, torch.eye(3) + 1)
    with pytest.raises(ExecutionError, match=cause):
        model(torch.ones(3, 3))


def test_singular_vectors_of_a_deficient_matrix_are_orthonormal():
    def each(x):
        u, s, vh = torch.linalg.svd(x)
        # The zeros are only as exact as the greatest values beside them, so they are shifted.
        return s + s[..., :1], u.mT @ u + 1, vh @ vh.mT + 1, u[..., :4] * s.unsqueeze(-2) @ vh

    x = torch.randn(2, 6, 2, dtype=torch.float64) @ torch.randn(2, 2, 4, dtype=torch.float64)
    check(each, x, also=[(x * 0,), (x * 1e200,)])


def test_random_numbers_are_fresh_and_well_distributed():
    def each(x):
        return (
            *(torch.rand_like(x), torch.rand_like(x), torch.randn_like(x)),
            *(torch.randperm(len(x)), torch.randint(3, 7, x.shape)),
            torch.multinomial(torch.tensor([1.0, 0, 3]).expand(len(x), 3), 1),
            *aten.native_dropout(x, 0.25, True),
        )

    x = torch.ones(20_000)
    program = to_edge(torch.export.export(Function(each), (x,))).to_executorch()
    model = rushlight.load(program.buffer)
    first, second = ([torch.as_tensor(result) for result in model(x)] for _ in range(2))
    assert not any(map(torch.equal, first, second, strict=True))
    u, v, normal, order, integers, chosen, dropped, kept = first
    # Each limit is over six standard deviations wide.
    steps = torch.linspace(0, 1, len(x))
    assert 0 <= u.min() <= u.max() < 1
    assert (u.sort().values - steps).abs().max() < 0.025
    assert (torch.special.ndtr(normal).sort().values - steps).abs().max() < 0.025
    related = torch.corrcoef(torch.stack([u, v, second[0], second[0].roll(1), u.roll(1)]))
    assert (related - torch.eye(5)).abs().max() < 0.05
    assert torch.equal(order.sort().values, torch.arange(len(x)))
    assert integers.unique().tolist() == [3, 4, 5, 6]
    assert chosen.unique().tolist() == [0, 2]
    for share in (kept, chosen == 2):
        assert share.float().mean() == pytest.approx(0.75, abs=0.02)
    assert_matches(dropped, kept / 0.75)


def test_fractional_pooling_with_given_samples():
    def each(x, u):
        options = {"return_indices": True}
        return (
            F.fractional_max_pool2d(
                x[:, :, 0], (2, 3), (4, 5), _random_samples=u[..., :2], **options
            ),
            F.fractional_max_pool3d(x, 2, (3, 1, 6), _random_samples=u, **options),
        )

    check(each, torch.randn(2, 3, 7, 9, 11), torch.rand(2, 3, 3))


def test_convolutions_read_through_borders_and_upsampling():
    def each(x, weight):
        sources = (
            *(F.pad(x, (1, 2, 2, 1), mode) for mode in ("reflect", "replicate", "circular")),
            *(F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")),
        )
        depthwise = weight[:, :1]
        return [(F.conv2d(y, weight), F.conv2d(y, depthwise, groups=20)) for y in sources]

    check(each, torch.randn(2, 20, 7, 9), torch.randn(20, 20, 3, 3))
