import copy

import pytest
import torch
import torch.nn.functional as F
from exir.support import Lambda, Stock, assert_same, values_of
from torch import nn

import rushlight
from rushlight.errors import ExportError
from rushlight.exir import ExecutorchBackendConfig, to_edge
from rushlight.formats import schema
from rushlight.formats.ptd import DataFile
from rushlight.runtime import Runtime
from rushlight.training.capture import export


def lenet():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 6, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(24, 10),
    )


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 10))


def normalised():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(72, 10))


class Trainer(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, images, labels):
        logits = self.net(images)
        return F.cross_entropy(logits, labels), logits


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(5, 1, 8, 8), torch.randint(10, (5,))


def step(program, *inputs):
    """The user's results, and the gradients and parameters by name, as stock gives them."""
    stock = Stock(program)
    (gradients,) = stock(method="__et_training_gradients_index_forward")
    (parameters,) = stock(method="__et_training_parameters_index_forward")
    names, outputs = stock(method="__et_training_fqn_forward"), stock(*inputs)
    return (
        outputs[:gradients],
        dict(zip(names, outputs[gradients:parameters], strict=True)),
        dict(zip(names, outputs[parameters:], strict=True)),
    )


@pytest.mark.parametrize("build", [lenet, mlp, normalised])
def test_loss_gradients_and_parameters_are_pytorchs(build, batch):
    net = build()
    reference = copy.deepcopy(net)
    program = export(net, batch, loss=F.cross_entropy)
    results, gradients, parameters = step(program, *batch)
    ours = Runtime.get().load_program(program.buffer).load_method("forward").execute(batch)
    assert_same(ours, [results, gradients, parameters])

    loss = F.cross_entropy(reference(batch[0]), batch[1])
    loss.backward()
    assert_same(results, loss)
    torch.testing.assert_close(gradients, {n: p.grad for n, p in reference.named_parameters()})
    torch.testing.assert_close(parameters, dict(reference.named_parameters()))
    assert all(parameter.grad is None for parameter in net.parameters())


def test_names_are_the_modules_unless_a_network_is_given(batch):
    trainer = Trainer(mlp())
    results, gradients, _ = step(export(trainer, batch), *batch)
    assert_same(results, trainer(*batch))
    assert list(gradients) == [name for name, _ in trainer.named_parameters()]
    _, gradients, _ = step(export(trainer, batch, network=trainer.net), *batch)
    assert list(gradients) == [name for name, _ in trainer.net.named_parameters()]


def test_the_file_holds_every_key_of_the_inference_programs_weights(batch, tmp_path):
    net = normalised()
    net[0].requires_grad_(False)
    training = export(net, batch, loss=F.cross_entropy)
    rushlight.export(net.eval(), batch[:1]).save(tmp_path / "net.pte", external_weights=True)

    keys = set(DataFile((tmp_path / "net.ptd").read_bytes(), "net.ptd").entries)
    infos = [tensor.extra_tensor_info for tensor in values_of(training, schema.Tensor)]
    assert {"0.weight", "1.running_var", "3.bias"} <= keys
    assert keys <= {info.fully_qualified_name for info in infos if info}
    assert list(step(training, *batch)[1]) == ["1.weight", "1.bias", "3.weight", "3.bias"]


def test_tied_and_unused_parameters():
    first, second = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
    second.weight = first.weight
    net = Lambda(lambda m, x: m.b(m.a(x)).square().sum(), a=first, b=second, spare=nn.Linear(1, 1))
    x = torch.randn(2, 3)
    _, gradients, _ = step(export(net, (x,)), x)
    net(x).backward()
    assert_same(gradients, first.weight.grad)


def joint_linear():
    module = Lambda(lambda m, x: m.linear(x).square().mean(), linear=nn.Linear(3, 2))
    program = torch.export.export(module, (torch.randn(4, 3),))
    return to_edge(torch.export.experimental._export_forward_backward(program))


def test_a_trainable_linear_holds_two_planned_tensors_with_an_initial_state():
    tensors = values_of(joint_linear().to_executorch(), schema.Tensor)
    assert [t.sizes for t in tensors if t.allocation_info and t.data_buffer_idx] == [[2, 3], [2]]


def test_trainable_weights_can_be_external(tmp_path):
    edge, x = joint_linear(), torch.randn(4, 3)
    program = edge.to_executorch(ExecutorchBackendConfig(external_mutable_weights=True))
    program.write_tensor_data_to_file(tmp_path)
    assert program._emitter_output.mutable_data is None
    stock = Stock(program, data=str(tmp_path / "_default_external_constant.ptd"))
    assert_same(stock(x), Stock(edge.to_executorch())(x))


def test_refusals(batch):
    with pytest.raises(ExportError, match=r"first result must be the loss.*\[5, 10\]"):
        export(mlp(), batch[:1])
    with pytest.raises(ExportError, match="requires_grad"):
        export(mlp().requires_grad_(False), batch, loss=F.cross_entropy)
    with pytest.raises(ExportError, match="submodules"):
        export(Trainer(mlp()), batch, network=mlp())
