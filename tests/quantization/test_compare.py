"""Finding the layer to leave in float, from Python and from the command line."""

import pytest
import torch
from exir.support import Lambda
from torch import nn

import rushlight
from rushlight.devtools import compare
from rushlight.errors import InputError


def fragile():
    """One of the inputs of layer 5 is huge, and ignored: int8 has no steps left for the others."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(72, 32), nn.ReLU(), nn.Linear(32, 8)),
    )
    model[1].running_var.fill_(0.3)
    model[1].bias.data[0] = 300
    model[5].weight.data[:, :9] = 0
    return model.eval()


def test_leaving_the_worst_layer_in_float_mends_the_model():
    model, samples = fragile(), list(torch.randn(4, 1, 3, 8, 8))
    options = {"quantize": "int8", "calibration": samples}
    program = rushlight.export(model, (samples[0],), **options).buffer
    result = compare(model, program, samples)

    worst, *others = result.layers
    assert worst.module == "5" and worst.own < 15
    assert {each.module for each in others if each.own > worst.own + 6} == {"0", "7"}
    actual, expected = (torch.cat(list(map(m, samples))) for m in (rushlight.load(program), model))
    ratio = 20 * (expected.norm() / (actual - expected).norm()).log10().item()
    last = next(layer for layer in others if layer.module == "7")
    assert [*result.outputs, last.total] == pytest.approx([ratio, ratio], abs=0.01)

    mended = rushlight.export(model, (samples[0],), keep_float=[worst.module], **options)
    result = compare(model, mended.buffer, samples)
    assert result.outputs[0] > 35 and result.layers[-1][::3] == ("5", False)


def test_a_float_file_with_external_weights_matches_and_another_model_is_refused(tmp_path):
    model, x = fragile(), torch.randn(1, 3, 8, 8)
    rushlight.export(model, (x,)).save(tmp_path / "model.pte", external_weights=True)
    result = compare(model, tmp_path / "model.pte", (x,))
    assert len(result.layers) == 3 and result.layers[0].own > 100
    model[7] = nn.Linear(32, 9)
    with pytest.raises(InputError, match="not this model's: the layer 7 has another shape"):
        compare(model, tmp_path / "model.pte", (x,))


def test_shared_layers_state_and_products_without_a_bias_are_measured():
    def forward(m, ids):
        return m.total.add_(m.layer(m.layer(m.table(ids)).transpose(0, 1))) * 1

    layers = {"table": nn.Embedding(9, 32), "layer": nn.Linear(32, 32)}
    model, ids = Lambda(forward, total=torch.ones(3, 2, 32), **layers), torch.randint(9, (2, 3))
    program = rushlight.export(model, (ids,), quantize="int4").buffer
    result = compare(model, program, [ids, ids])
    assert sorted(layer.module for layer in result.layers) == ["layer", "layer", "table"]
    assert all(18 < layer.own < 30 and layer.quantized for layer in result.layers)
    assert 18 < result.outputs[0] < 35
