"""Small random language models, a tokenizer of bytes, and a model that follows a script."""

import numpy as np
import tokenizers
import torch
import transformers

from rushlight.llm.session import Session
from rushlight.llm.settings import Settings
from rushlight.llm.tokenizer import JsonTokenizer

END, VOCABULARY, WINDOW = 256, 288, 20
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}
_GROUPED = {"num_key_value_heads": 2}
_SLIDING = _GROUPED | {
    "num_hidden_layers": 2,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0, 2.5],
    "long_factor": [4.0] * 4,
}
FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "mistral": _GROUPED | {"sliding_window": WINDOW},
    "qwen2": _SLIDING | {"use_sliding_window": True},
    "qwen3": _GROUPED | {"head_dim": 32},
    "gemma": {"num_key_value_heads": 1, "head_dim": 32},
    "gemma2": _SLIDING | {"head_dim": 32, "attn_logit_softcapping": 1.0},
    "gemma3_text": _SLIDING | {"head_dim": 32},
    "phi": {"partial_rotary_factor": 0.5},
    "phi3": _GROUPED
    | {
        "sliding_window": WINDOW,
        "rope_parameters": _LONGROPE,
        "original_max_position_embeddings": 256,
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


def model_of(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **_SIZES | FAMILIES.get(family, {}) | changes
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def tokenizer_of(template=TEMPLATE):
    """One token for each byte, so that most characters are split, and then END."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    )


def greedy(model, prompt, count):
    tokens = torch.tensor([prompt])
    whole = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )
    return whole[0, len(prompt) :].tolist()


class Script:
    """A feeder that says the given tokens, and raises the given exceptions, in turn."""

    vocabulary = VOCABULARY

    def __init__(self, steps, context):
        self.steps, self.context, self.cache, self.prompts = iter(steps), context, [], []

    def feed(self, tokens, start, all_rows=False):
        assert start <= len(self.cache) and start + len(tokens) <= self.context
        self.cache[start:] = tokens
        if isinstance(step := next(self.steps), BaseException):
            raise step
        self.prompts.append(list(self.cache))
        return np.eye(1, self.vocabulary, step, np.float32)


def scripted(*parts, context=200, template=TEMPLATE):
    """A session whose model says each text. END ends a reply."""
    tokenizer = JsonTokenizer(tokenizer_of().backend_tokenizer.to_str().encode())
    steps = [s for p in parts for s in (tokenizer.encode(p) if isinstance(p, str) else [p])]
    settings = Settings(context, [END], template, {"eos_token": "<end>"})
    return Session(Script(steps, context), tokenizer, settings)
