"""A training step of the digits CNN, against eager PyTorch on the same threads."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import tables
from benchmarks.workspace import Workspace

BATCH, STEPS = 32, 300


def measure(engine: str, path: str, threads: int, optimizer: str) -> dict[str, Any]:
    """The median seconds of a step, and the first losses."""
    import torch

    from benchmarks import digits

    images, labels = (each[: BATCH * 50] for each in digits.shuffled())
    pairs = zip(images.reshape(50, BATCH, 1, 8, 8), labels.reshape(50, BATCH), strict=True)
    batches: list[Any] = list(pairs)
    step = (_ours if engine == "rushlight" else _eager)(path, threads, optimizer)
    if engine != "rushlight":
        batches = [tuple(map(torch.from_numpy, batch)) for batch in batches]
    times, losses = [], []
    for number in range(STEPS):
        start = time.perf_counter()
        losses.append(step(*batches[number % len(batches)]))
        times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times), "losses": losses[:20]}


def export(path: str) -> None:
    import torch

    from benchmarks import digits
    from rushlight import training

    batch = tuple(torch.from_numpy(each[:BATCH]) for each in digits.shuffled())
    training.export(digits.network(), batch, loss=torch.nn.functional.cross_entropy).save(path)


def _ours(path: str, threads: int, name: str) -> Callable[[Any, Any], float]:
    from rushlight import training

    module = training.load(path, threads)
    optimizer = getattr(training, name)(module, lr=0.01)

    def step(images: Any, labels: Any) -> float:
        loss = module.forward_backward(images, labels)
        optimizer.step()
        return float(loss)

    return step


def _eager(path: str, threads: int, name: str) -> Callable[[Any, Any], float]:
    import torch

    from benchmarks import digits

    torch.set_num_threads(threads)
    net = digits.network()
    optimizer = getattr(torch.optim, name)(net.parameters(), lr=0.01)

    def step(images: Any, labels: Any) -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    columns = ["optimizer", "threads", "ours, ms", "PyTorch, ms", "ratio", "worst loss difference"]
    table, worst = tables.figures_table(f"A training step on {BATCH} digits", columns), 0.0
    with TemporaryDirectory() as folder:
        workspace, path = Workspace(Path(folder), Path(folder)), f"{folder}/train.pte"
        workspace.call(export, path)
        for optimizer in ("SGD", "AdamW"):
            for threads in (1, 2):
                ours, eager = (
                    workspace.call(measure, engine, path, threads, optimizer)
                    for engine in ("rushlight", "pytorch")
                )
                gap = max(abs(a - b) for a, b in zip(ours["losses"], eager["losses"], strict=True))
                worst, times = max(worst, gap), (ours["seconds"], eager["seconds"])
                figures = [f"{1e3 * each:.3f}" for each in times] + [f"{times[1] / times[0]:.2f}"]
                table.add_row(optimizer, str(threads), *figures, f"{gap:.0e}")
    tables.show([table])
    if not worst <= 1e-3:
        raise SystemExit("the losses differ from PyTorch's")
