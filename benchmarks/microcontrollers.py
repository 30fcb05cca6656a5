"""Code, RAM and executed instructions on QEMU's microcontroller boards.

Nothing is timed: an instruction is not a cycle, and QEMU has no wait states or caches.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

import rushlight
from benchmarks import boards, models, tables
from benchmarks.measurements import relative_error
from benchmarks.model_parts import Built, with_statistics
from rushlight.compiler.pipeline import compile_program
from rushlight.compiler.processors import host_target
from rushlight.formats.pte import ProgramFile

_Run = tuple[tuple[str, str], int | None]
"""A target and its level, and a limit on RAM."""

_PROCESSORS = [
    *((name, "hard") for name in ("cortex-m4", "cortex-m7", "cortex-m33", "cortex-m55")),
    *(("riscv32", level) for level in ("imafc", "imac")),
]
_M4, _M55 = _PROCESSORS[0], _PROCESSORS[3]
# Without an FPU, a multiply-add rounds twice, which may move an activation by one step.
_TOLERANCES = {"int8": 2e-2, None: 1e-5}


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, expansion: int, filters: int, stride: int) -> None:
        super().__init__()
        wide = channels * expansion
        self.layers = nn.Sequential(
            *(_normalised(nn.Conv2d(channels, wide, 1)) if expansion > 1 else ()),
            *_normalised(nn.Conv2d(wide, wide, 3, stride, padding=1, groups=wide)),
            *_normalised(nn.Conv2d(wide, filters, 1))[:-1],
        )
        self.is_residual = stride == 1 and channels == filters

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.layers(x) if self.is_residual else self.layers(x)


def _normalised(convolution: nn.Conv2d) -> list[nn.Module]:
    return [convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU6()]


def small_mobilenet(side: int = 96, stages: int = 7) -> Built:
    """MobileNetV2 at about a third of its width, on a grey picture."""
    layers, channels = _normalised(nn.Conv2d(1, 16, 3, 2, padding=1)), 16
    plan = [(1, 8, 1, 1), (6, 8, 2, 2), (6, 16, 3, 2), (6, 24, 4, 2), (6, 32, 3, 1)]
    plan += [(6, 56, 3, 2), (6, 112, 1, 1)]
    for expansion, filters, count, stride in plan[:stages]:
        for number in range(count):
            layers.append(_Bottleneck(channels, expansion, filters, 1 if number else stride))
            channels = filters
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)
    return with_statistics(nn.Sequential(*layers, *head), torch.randn(1, 1, side, side))


def export(build: Callable[[], Built], scheme: str | None, path: Path) -> np.ndarray:
    """Write the program, and return an input for it."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, (x,) = build()
        samples = [(torch.randn_like(x),) for _ in range(4)] if scheme else None
    rushlight.export(module.eval(), (x,), quantize=scheme, calibration=samples).save(path)
    return x.numpy()


def multiply_adds(path: Path) -> int:
    """Of the model as it is written, so rows that are computed twice count as overhead."""
    artifact = compile_program(ProgramFile(path.read_bytes(), path.name), host_target())
    return artifact.methods["forward"].multiply_adds


def main() -> None:
    spotter, autoencoder = models.MODELS["keyword_spotter"], models.MODELS["autoencoder"]
    both = [(_M4, None), (_M55, None)]
    budgets = [(_M4, 120_000), (_M4, 80_000)]
    cases: list[tuple[str, Callable[[], Built], str | None, Sequence[_Run]]] = [
        ("keyword_spotter", spotter, "int8", [(each, None) for each in _PROCESSORS]),
        ("autoencoder", autoencoder, "int8", both),
        ("small_mobilenet", small_mobilenet, "int8", [*both, *budgets]),
        ("keyword_spotter", spotter, None, both),
    ]
    headers = ["model", "target", "--ram", "code, kB", "weights, kB", "RAM, kB", "instructions"]
    table = tables.figures_table("One call", [*headers, "per multiply-add", "difference"])
    wrong = []
    with TemporaryDirectory() as name:
        folder, path = Path(name), Path(name, "model.pte")
        for model, build, scheme, runs in cases:
            x = export(build, scheme, path)
            expected, work = np.asarray(rushlight.load(path)(x)), multiply_adds(path)
            for (platform, cpu), ram in runs:
                run = boards.measure(path, platform, folder, x, expected, cpu=cpu, ram=ram)
                error = relative_error(run.result, expected)
                sizes = run.report.code_bytes, run.report.weight_bytes, run.report.ram_bytes
                labels = f"{model} {scheme or 'fp32'}", f"{platform} {cpu}"
                table.add_row(
                    *labels,
                    f"{ram // 1000}kB" if ram else "",
                    *(f"{size / 1e3:.1f}" for size in sizes),
                    f"{run.instructions / 1e6:.2f} M",
                    f"{run.instructions / work:.2f}",
                    f"{error:.0e}" if error else "0",
                )
                if not error <= _TOLERANCES[scheme]:
                    wrong.append(" on ".join(labels))
    tables.show([table])
    if wrong:
        raise SystemExit(f"answers differ from the Python runtime's: {'; '.join(wrong)}")
