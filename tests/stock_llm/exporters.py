"""Small random language models, as ExecuTorch's and transformers' own exporters write them."""

import json
from functools import reduce

import torch
import transformers
from executorch.examples.models.llama.export_llama_lib import export_llama
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.extension.llm.export.config.llm_config import LlmConfig
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

VOCABULARY, CHUNK, CONTEXT = 320, 8, 48
PARAMETERS = {
    "dim": 64,
    "hidden_dim": 64,
    "n_heads": 4,
    "n_kv_heads": 2,
    "n_layers": 1,
    "vocab_size": VOCABULARY,
}
CACHE = {"model.use_kv_cache": True}
CUSTOM = CACHE | {"model.use_sdpa_with_kv_cache": True}
# ExecuTorch allows a call one token more than the window.
RING = {"model.local_global_attention": [4], "export.max_seq_length": 5}
STATIC = {"model.enable_dynamic_shape": False}
NO_CACHE = {"export.max_seq_length": CONTEXT}
VARIANTS = {
    "no cache": NO_CACHE,
    "no cache, static": NO_CACHE | STATIC | {"debug.generate_full_logits": True},
    "plain cache": CACHE,
    "plain cache, static": CACHE | STATIC,
    "custom": CUSTOM,
    "custom, static": CUSTOM | STATIC,
    "custom, every row": CUSTOM | {"debug.generate_full_logits": True},
    "quantized cache": CUSTOM | {"model.quantize_kv_cache": True},
    "ring": CUSTOM
    | {"debug.generate_full_logits": True}
    | RING
    | {"model.use_custom_sdpa_with_attention_mask": True},
    "plain ring": CACHE | RING,
    "sinks": CUSTOM | {"model.use_attention_sink": "2,8"},
    "xnnpack": CUSTOM | {"backend.xnnpack.enabled": True, "backend.xnnpack.extended_ops": True},
    "8da4w": CUSTOM
    | {
        "backend.xnnpack.enabled": True,
        "backend.xnnpack.extended_ops": True,
        "quantization.qmode": "8da4w",
        "quantization.group_size": 32,
        "quantization.embedding_quantize": "4,32",
    },
    "8-bit embedding": CUSTOM | {"quantization.embedding_quantize": "8,0"},
}


def eager_llama():
    torch.manual_seed(0)
    arguments = ModelArgs(**PARAMETERS, max_context_len=CONTEXT, generate_full_logits=True)
    return construct_transformer(arguments).eval()


def export_with_executorch(folder, options):
    torch.save(eager_llama().state_dict(), folder / "weights.pth")
    (folder / "params.json").write_text(json.dumps(PARAMETERS))
    config = LlmConfig()
    settings = {
        "base.checkpoint": str(folder / "weights.pth"),
        "base.params": str(folder / "params.json"),
        "export.max_seq_length": CHUNK,
        "export.max_context_length": CONTEXT,
        "export.output_name": str(folder / "model.pte"),
    }
    for key, value in (settings | options).items():
        *groups, name = key.split(".")
        setattr(reduce(getattr, groups, config), name, value)
    export_llama(config)
    return folder / "model.pte"


def eager_transformer():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    return transformers.LlamaForCausalLM(config).eval()


def export_with_transformers(dynamic, constant_methods=None):
    """Optimum does the same, and adds constant methods."""
    model = eager_transformer()
    model.generation_config.cache_implementation = "static"
    wrapper = TorchExportableModuleForDecoderOnlyLM(model, batch_size=1, max_cache_len=CONTEXT)
    count = Dim("count", max=CHUNK)
    with torch.no_grad():
        traced = wrapper.export(
            input_ids=torch.zeros(1, 3 if dynamic else 1, dtype=torch.int64),
            dynamic_shapes={"input_ids": {1: count}, "cache_position": {0: count}}
            if dynamic
            else None,
        )
    config = EdgeCompileConfig(_check_ir_validity=False)
    return to_edge(traced, constant_methods, config).to_executorch().buffer
