"""The quantized operators, against PyTorch's definitions and stock ExecuTorch's kernels."""

import executorch.exir.passes._quant_patterns_and_replacements
import executorch.kernels.quantized  # noqa: F401
import pytest
import torch
from exir.support import Stock
from oracle import TARGET_NAMES, assert_matches, check, exported
from torchao.quantization import quant_primitives as affine

import rushlight
from rushlight.errors import ExecutionError, UnsupportedError
from rushlight.quantization.int4 import dequantize_int4, quantize_int4
from rushlight.quantization.int8 import quantize_int8, round_to_int8

ops = torch.ops.quantized_decomposed
INT8, UINT8 = (-128, 127, torch.int8), (0, 255, torch.uint8)


def both_ways(name, x, *scheme, overload="default", more=(), last=()):
    stored = getattr(getattr(ops, f"quantize_{name}"), overload)(x, *scheme, *more)
    dequantize = getattr(getattr(ops, f"dequantize_{name}"), overload)
    return stored, dequantize(stored, *scheme, *more, *last)


def test_given_parameters_round_and_clamp_as_pytorch_does():
    def every_scheme(x, scales, zeros):
        grouped = scales.view(2, 3), zeros.view(2, 3)
        return [
            *(both_ways("per_tensor", x, 0.25, zero, *INT8) for zero in (-128, 3, 127)),
            both_ways("per_tensor", x, 0.013, 200, *UINT8),
            both_ways("per_tensor", x, 1e-4, -7, -32768, 32767, torch.int16),
            both_ways("per_tensor", x, 1e-5, 0, -(2**31), 2**31 - 1, torch.int32),
            both_ways("per_tensor", x, scales[:1], zeros[:1], *INT8, overload="tensor"),
            both_ways("per_channel", x, scales, zeros, 0, *INT8),
            both_ways("per_channel", x.view(2, 6, 9), scales, zeros, 1, -8, 7, torch.int8),
            both_ways("per_token", x, scales[:, None], zeros[:, None], *INT8, last=[torch.float]),
            both_ways(
                "per_channel_group", x.view(2, 54), *grouped, *INT8, more=[18], last=[torch.float]
            ),
        ]

    x = torch.randn(6, 18) * 3
    x[0, :6] = torch.tensor([0.125, 0.375, -0.125, 90, -90, 0])
    scales = torch.tensor([0.07, 0.013, 0.3, 0.11, 1.7, 0.021])
    check(every_scheme, x, scales, torch.tensor([0, 5, -7, 2, 7, -1]), targets=TARGET_NAMES)


def test_chosen_parameters_match_for_any_number_of_rows():
    def choices(x):
        return [
            ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8),
            ops.choose_qparams_symmetric.tensor(x, -127, 127, 1e-7, torch.int8),
            ops.choose_qparams_per_token_asymmetric(x, torch.int8),
            ops.choose_qparams_per_token(x, torch.int8),
        ]

    x = torch.randn(2, 7, 40)
    x[0, 1], x[0, 2] = x[0, 1].abs() + 1, -x[0, 2].abs() - 1
    rows = torch.export.Dim("rows", min=1, max=9)
    model = rushlight.load(exported(choices, x, dynamic=[{1: rows}]))
    for given in (x, x[:, 3:4].contiguous()):
        for ours, theirs in zip(model(given), choices(given), strict=True):
            torch.testing.assert_close(ours, theirs, check_dtype=False, rtol=1e-6, atol=0)


def test_affine_operators_match_torchao():
    def blocks(x):
        results = []
        for mapping in affine.MappingType:
            for block, limits in (((1, 8), (-8, 7)), ((1, 32), (None, None)), ((2, 4), (-4, 3))):
                scheme = affine.choose_qparams_affine(x, mapping, block, torch.int8, *limits)
                given = [each.detach() for each in scheme]
                stored = affine.quantize_affine(x * 0.9, block, *given, torch.int8, *limits)
                restored = affine.dequantize_affine(stored, block, *given, torch.int8, *limits)
                results += [scheme, stored, restored]
        return results

    check(blocks, torch.randn(4, 32))


def test_executorchs_own_operators_match_its_kernels():
    def kernels(packed, signed, scales, zeros, ids):
        first = scales[:, 0].contiguous()
        return [
            ops.embedding_byte(signed, first, None, -128, 127, ids),
            ops.embedding_byte.dtype(signed, scales, zeros, -128, 127, ids, dtype=torch.float),
            ops.embedding_4bit(packed, scales, zeros, -8, 7, ids),
            ops.embedding_4bit.dtype(packed, first, None, -8, 7, ids, dtype=torch.float),
            ops.embedding_2bit(packed, scales, None, -2, 1, ids),
        ]

    packed = torch.randint(256, (5, 8), dtype=torch.uint8)
    parameters = torch.rand(5, 2) + 0.1, torch.randint(-2, 3, (5, 2)).float()
    inputs = packed, packed.view(torch.int8).clone(), *parameters, torch.tensor([4, 0, 4])
    program = exported(kernels, *inputs)
    model = rushlight.load(program)
    assert_matches(model(*inputs), Stock(program)(*inputs))
    with pytest.raises(ExecutionError, match="index 5 is out of range"):
        model(*inputs[:4], torch.tensor([0, 5, 1]))


@pytest.fixture
def shapes_of_mixed_operators():
    """ExecuTorch declares these without saying what they return."""
    with torch.library._scoped_library("quantized_decomposed", "IMPL") as library:
        library.impl("mixed_mm", lambda x, w, *_: x.new_empty(len(x), w.shape[1]), "Meta")
        library.impl("mixed_linear", lambda x, w, *_: x.new_empty(len(x), len(w)), "Meta")
        library.impl("add", lambda a, *_: torch.empty_like(a), "Meta")
        yield


def test_mixed_products_and_sums_match_executorchs_kernels(shapes_of_mixed_operators):
    def kernels(x, weight, scales, a, b):
        return [
            ops.mixed_mm(x, weight, scales, None),
            ops.mixed_linear(x, weight, scales, None),
            ops.add(a, 0.11, 3, 0, 255, b, 0.23, 130, 0, 255, 0.171, 100, 0, 255),
        ]

    weight = torch.randint(-128, 128, (8, 8), dtype=torch.int8)
    terms = (torch.randint(256, (4, 5), dtype=torch.uint8) for _ in range(2))
    inputs = torch.randn(3, 8), weight, torch.rand(8), *terms
    program = exported(kernels, *inputs)
    assert_matches(rushlight.load(program)(*inputs), Stock(program)(*inputs))


def test_an_outlier_coarsens_only_its_own_group():
    x = torch.randn(2, 3, 96)
    x[0, 0, 5], x[0, 1, :32], x[1, 0, 40], x[1, 1] = 1e4, 0, torch.nan, 1e-42
    rounded = check(lambda x: round_to_int8(x, 32), x)(x)
    assert (rounded - x)[0, 0, 32:].abs().max() < 0.02 and not rounded[0, 0, :5].any()
    assert rounded.isnan().sum() == 32


def test_int4_holds_the_even_column_in_the_low_half():
    packed = torch.tensor([[0x80, 0xF9]], dtype=torch.uint8)
    scales = torch.tensor([[0.5, -2.0]], dtype=torch.bfloat16)
    model = check(lambda *inputs: dequantize_int4(*inputs), packed, scales)
    assert model(packed, scales).tolist() == [[-4, 0, -2, -14]]


@pytest.mark.parametrize("signed", [True, False])
def test_the_search_for_int4_scales_beats_the_largest_magnitude(signed):
    weight = torch.randn(64, 128)
    weight[0], weight[1], weight[2, :32] = 0, 3, 1e-42
    packed, scales = quantize_int4(weight, signed_scales=signed)
    restored, groups = dequantize_int4(packed, scales), weight[3:].view(-1, 32)
    step = groups.abs().amax(1, keepdim=True) / 7.5
    plain = (groups / step).round().clamp(-8, 7) * step
    assert (restored - weight)[3:].norm() < 0.97 * (plain - groups).norm()
    assert not restored[0].any() and (restored[1] - 3).abs().max() < 0.02
    assert signed or (scales > 0).all()


@pytest.mark.parametrize("axis", [0, 1])
def test_int8_rounding_errors_cancel_within_each_channel(axis):
    weight = torch.randn(24, 24, 3, 3)
    weight[0], weight[1] = 0, -2
    stored, scales = quantize_int8(weight, axis)
    errors = weight.movedim(axis, 0).flatten(1) / scales[:, None] - stored.movedim(axis, 0).flatten(
        1
    )
    assert errors.abs().max() < 1 and errors.sum(1).abs().max() < 0.501
    assert stored.min() == -127 and errors.square().mean() < 0.1


def test_too_few_scales_are_refused():
    def mismatched(stored, scales):
        return ops.dequantize_per_channel(stored, scales, None, 0, *INT8)

    with pytest.raises(UnsupportedError, match="must match, but are 3 and 4"):
        exported(mismatched, torch.ones(4, 2, dtype=torch.int8), torch.ones(3))
