"""Every target's code really runs, whatever the host."""

import re
from functools import cache

import pytest
import torch
from oracle import assert_matches, exported
from targets.harness import check_on, run_on
from targets.machines import MACHINES, Bochs, Native, tool
from torch import nn
from torch.export import Dim
from torch.nn import functional

from rushlight.compiler.pipeline import compile_program
from rushlight.compiler.processors import TARGETS, host_target
from rushlight.errors import ExecutionError
from rushlight.formats.pte import ProgramFile

HOST = host_target()
ARM = MACHINES["neon"]
WIDE = TARGETS["avx512"]._replace(triple=HOST.triple, cpu=HOST.cpu, features=HOST.features)
"""AVX-512's tiles and vector lengths, in this processor's instructions."""

everywhere = pytest.mark.parametrize(
    ("machine", "target", "threads"),
    [(ARM, TARGETS["neon"], 3), (Bochs("tigerlake"), TARGETS["avx512"], 1), (Native(), WIDE, 2)],
    ids=["neon", "avx512", "wide"],
)


def vision():
    model = nn.Sequential(
        *(nn.Conv2d(3, 19, 3, stride=2, padding=1), nn.BatchNorm2d(19), nn.ReLU6()),
        *(nn.Conv2d(19, 19, 3, padding=1, groups=19), nn.Hardswish(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(19, 70, 1), nn.GroupNorm(7, 70), nn.SiLU(), nn.AvgPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(70, 37)),
    )
    return model, None, [(torch.randn(2, 3, 29, 31),)]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.first, self.second = (
            nn.Embedding(50, 48),
            nn.LayerNorm(48),
            nn.RMSNorm(48),
        )
        self.qkv, self.up, self.down = nn.Linear(48, 144), nn.Linear(48, 131), nn.Linear(131, 48)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, 2, 24)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2)
        x = x + self.down(functional.gelu(self.up(self.second(x))))
        return x, x.softmax(-1)


def text():
    calls = [(torch.randint(50, (1, length)),) for length in (9, 2, 37, 70)]
    return Decoder(), ({1: Dim("length", min=2, max=70)},), calls


class Maths(nn.Module):
    def forward(self, x, n):
        functions = "exp", "expm1", "log", "log1p", "erf", "tanh", "sigmoid", "sin", "cos", "atan"
        return (
            [getattr(x, name)() for name in (*functions, "sqrt", "round", "floor")],
            [x.half().float(), x.bfloat16(), x.double().exp(), x.int(), x.maximum(x.flip(1))],
            [x.sum(1), x.amax(0), x.argmax(1), x.cumsum(1), n // 7, n % -3, n.to(torch.int8)],
        )


def maths():
    return Maths(), None, [(torch.randn(5, 53) * 3, torch.randint(-999, 999, (67,)))]


class Spectra(nn.Module):
    def forward(self, x):
        z = torch.fft.rfft(x)
        return z, z.sqrt(), z.cdouble() ** z, (z / z.abs()).exp(), z @ z.mH, torch.fft.irfft(z)


def spectra():
    return Spectra(), None, [(torch.randn(3, 60) / 8,)]


@cache
def case(make):
    model, dynamic, calls = make()
    program = exported(model, *calls[0], dynamic=dynamic)
    with torch.no_grad():
        return program, calls, [model(*inputs) for inputs in calls]


@everywhere
@pytest.mark.parametrize(
    ("make", "kernels"),
    [
        (vision, "matmul depthwise pool"),
        (text, "matmul attention"),
        (maths, "map reduce"),
        (spectra, "matmul"),
    ],
)
def test_models_match_pytorch(machine, target, threads, make, kernels):
    program, calls, expected = case(make)
    artifact, results = run_on(machine, target, program, calls, threads)
    assert_matches(results, expected, 1e-5)
    used = {name.split("_")[0] for name in artifact.methods["forward"].kernels}
    assert used >= set(kernels.split())


def test_the_pool_shares_out_many_kernels_on_arm():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(96, 96), nn.Tanh()) for _ in range(6)))
    first, *others = [(torch.randn(64, 96),) for _ in range(5)]
    check_on(ARM, TARGETS["neon"], model, *first, also=others, threads=4)


def test_a_failed_check_is_reported_on_arm():
    program, _, _ = case(text)
    with pytest.raises(ExecutionError, match="index 50 is out of range"):
        run_on(ARM, TARGETS["neon"], program, [(torch.tensor([[1, 50, 2]]),)])


def test_bochs_refuses_instructions_that_its_processor_lacks():
    (program, calls, expected), haswell = case(maths), Bochs("corei7_haswell_4770")
    assert_matches(run_on(haswell, TARGETS["avx2"], program, calls)[1], expected)
    with pytest.raises(pytest.fail.Exception, match="stopped early"):
        run_on(haswell, TARGETS["avx512"], program, calls)


@pytest.mark.parametrize(
    ("name", "multiply_add", "stack"),
    [("avx512", r"vfmadd\w+ .*%zmm", r"\(%r[sb]p\).*zmm|zmm.*\(%r[sb]p\)"), ("neon", "fmla", "sp")],
)
def test_a_products_sums_stay_in_registers(tmp_path, name, multiply_add, stack):
    target, program = TARGETS[name], exported(nn.Linear(384, 512), torch.randn(96, 384))
    artifact = compile_program(ProgramFile(program, "program"), target)
    (tmp_path / "code.o").write_bytes(artifact.objects[0])
    objdump = f"{target.architecture}-linux-gnu-objdump"
    lines = tool(tmp_path, objdump, "-d", "--no-show-raw-insn", "code.o").decode().splitlines()
    steps = [number for number, line in enumerate(lines) if re.search(multiply_add, line)]
    assert len(steps) >= 20
    assert not [line for line in lines[steps[0] : steps[-1]] if re.search(stack, line)]
