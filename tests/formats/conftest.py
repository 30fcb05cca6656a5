"""Programs made by stock ExecuTorch, which is the other side of every format."""

import random

import pytest
import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass


class Stateful(torch.nn.Module):
    """Has constants, an initial state, a branch, a dynamic axis and several kinds of value."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(3, 3).requires_grad_(False)
        self.register_buffer("total", torch.tensor([5.0, -1.0, 3.0]))

    def forward(self, x):
        y = self.linear(x).clamp(min=-float("inf"), max=9.5)
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        self.total.add_(y.sum(0))
        return torch.cat([y, y + self.total])[:, torch.tensor([2, 0])]


def export(partitioner=None, **config):
    shapes = ({0: torch.export.Dim("batch", max=4)},)
    program = torch.export.export(Stateful(), (torch.ones(2, 3),), dynamic_shapes=shapes)
    edge = exir.to_edge(program, constant_methods={"about": [7, "seven", True]})
    if partitioner:
        edge = edge.to_backend(partitioner)
    passes = [InitializedMutableBufferPass(["total"])]
    return edge.to_executorch(exir.ExecutorchBackendConfig(passes=passes, **config))


@pytest.fixture
def eager():
    return Stateful()


@pytest.fixture(scope="session")
def portable():
    return export()


@pytest.fixture(scope="session")
def delegated():
    return export(XnnpackPartitioner())


@pytest.fixture(scope="session")
def external():
    return export(external_constants=True)


@pytest.fixture(scope="session")
def damage():
    """Yields seeded variants of a file, each with a few of its first bytes changed."""

    def variants(data, limit, count):
        generator = random.Random(0)
        for _ in range(count):
            changed = bytearray(data)
            for _ in range(generator.randint(1, 3)):
                at = generator.randrange(limit - 4)
                word = generator.choice([0, 1, 4, 2**31 - 1, 2**31, 2**32 - 1, 2**32 - 4])
                if generator.random() < 0.3:
                    changed[at & ~3 : (at & ~3) + 4] = word.to_bytes(4, "little")
                else:
                    changed[at] ^= 1 << generator.randrange(8)
            yield changed

    return variants
