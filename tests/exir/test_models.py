import runpy
from pathlib import Path

import pytest
import torch
from exir.support import Stock, assert_same, read

import rushlight

BENCHMARKS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "models.py"))


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARKS["GROUPS"]["main"])
def test_benchmark_model_runs_on_stock(name):
    module, inputs = BENCHMARKS["build"](name)
    expected = module(*inputs)
    actual = Stock(rushlight.export(module, inputs))(*inputs)
    assert_same(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def test_transformer_with_keywords_a_dynamic_length_and_a_model_output():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    model = transformers.BertModel(config).eval()

    def inputs(length):
        mask = (torch.arange(length) < max(length - 2, 1)).long()
        return {"input_ids": torch.randint(50, (1, length)), "attention_mask": mask[None]}

    axes = {1: torch.export.Dim("length", min=1, max=256)}
    program = rushlight.export(model, (), inputs(8), dict.fromkeys(inputs(8), axes))

    file, stock, ours = read(program), Stock(program), rushlight.load(program.buffer)
    assert [each.name for each in file.metadata.methods["forward"].inputs] == list(inputs(8))
    assert "pooler_output" in file.program.execution_plan[0].container_meta_type.encoded_out_str
    for length in (1, 2, 37, 256):
        given = inputs(length)
        assert_same(stock(*given.values()), model(**given), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(ours(**given), dict(model(**given)), rtol=1e-4, atol=1e-4)
