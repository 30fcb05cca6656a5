"""Write Whisper as one file with two methods. whisper_transcribe.py runs it.

    python examples/whisper_export.py whisper.pte [MODEL]

`encode` listens to 30 seconds of sound, and leaves each decoder layer's cross-attention keys and
values in the state. `decode` reads those, and keeps its own keys and values there too.
"""

import sys
from types import SimpleNamespace

import torch
import transformers
from torch.export import Dim

import rushlight
from rushlight.exir.tracing import capture
from rushlight.llm.attention import ATTENTION, LayerCache, Step
from rushlight.llm.decoder import sharing_weights
from rushlight.llm.tokenizer import JsonTokenizer


def caches(config, length):
    heads = config.decoder_attention_heads
    shape = [1, heads, length, config.d_model // heads]
    layers = [LayerCache(shape, shape, torch.float32) for _ in range(config.decoder_layers)]
    return torch.nn.ModuleList(layers)


class Encode(torch.nn.Module):
    def __init__(self, model, extractor, heard):
        super().__init__()
        self.model, self.heard, self.hop = model, heard, extractor.hop_length
        self.register_buffer("window", torch.hann_window(extractor.n_fft))
        self.register_buffer("filters", torch.tensor(extractor.mel_filters.T, dtype=torch.float32))

    def forward(self, samples):
        spectrum = samples.stft(len(self.window), self.hop, window=self.window, return_complex=True)
        levels = (self.filters @ spectrum[:, :-1].abs() ** 2).clamp(min=1e-10).log10()
        features = (torch.maximum(levels, levels.max() - 8) + 4) / 4
        states = self.model.encoder(features[None]).last_hidden_state
        for layer, cache in zip(self.model.decoder.layers, self.heard, strict=True):
            attention = layer.encoder_attn
            for project, held in ((attention.k_proj, cache.keys), (attention.v_proj, cache.values)):
                held.copy_(project(states).unflatten(2, (attention.num_heads, -1)).transpose(1, 2))
        return states


class BothCaches(transformers.EncoderDecoderCache):
    """Tells transformers that the cross-attention keys and values are there already."""

    is_sliding = is_linear = is_dummy = ()  # Asked only for masks, which `step` builds.

    def __init__(self, step, heard):
        self.self_attention_cache = step
        self.cross_attention_cache = SimpleNamespace(layers=heard)
        self.is_updated = dict.fromkeys(range(len(heard)), True)


class Decode(torch.nn.Module):
    def __init__(self, model, heard):
        super().__init__()
        model = sharing_weights(model)
        model.set_attn_implementation(ATTENTION)
        self.decoder, self.head = model.model.decoder, model.proj_out
        self.context = model.config.max_target_positions
        self.heard, self.said = heard, caches(model.config, self.context)

    def forward(self, tokens, start):
        """The logits after the last of the tokens, which follow `start` earlier ones."""
        step = Step(self.said, start, tokens.shape[1], self.context)
        states = self.decoder(
            tokens,
            encoder_hidden_states=torch.empty(0),  # Only its presence matters.
            cache=BothCaches(step, self.heard),
            position_ids=step.positions[None],
            visible=step.visible,
        ).last_hidden_state
        return self.head(states[0, -1])


def export(path, name="openai/whisper-tiny"):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    extractor, generation = processor.feature_extractor, model.generation_config
    heard = caches(model.config, model.config.max_source_positions)
    methods = {
        "encode": torch.export.export(
            Encode(model.model, extractor, heard), (torch.zeros(extractor.n_samples),)
        ),
        "decode": capture(
            Decode(model, heard),
            (torch.zeros(1, 3, dtype=torch.int64), torch.tensor([0])),
            dynamic_shapes=({1: Dim("n", min=1, max=4)}, None),
        ),
    }
    definition = processor.tokenizer.backend_tokenizer.to_str().encode()
    properties = {
        "tokenizer": JsonTokenizer(definition).packed(),
        "rate": extractor.sampling_rate,
        "samples": extractor.n_samples,
        "context": model.config.max_target_positions,
        "start": generation.decoder_start_token_id,
        "languages": sorted(generation.lang_to_id.values()),
        "task": [generation.task_to_id["transcribe"], generation.no_timestamps_token_id],
        "end": generation.eos_token_id,
        "never": generation.suppress_tokens,
        "never_first": generation.begin_suppress_tokens,
    }
    rushlight.export(methods, properties=properties).save(path)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    export(*sys.argv[1:])
