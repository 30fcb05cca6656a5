"""Real models, downloaded from Hugging Face, against transformers."""

import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from language_models import greedy

import rushlight
from examples import whisper_export, whisper_transcribe
from rushlight import llm

# A LibriVox reading, from Debian's pocketsphinx-testdata.
RECORDING = Path(
    "/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0880.wav"
)


def exported(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model, tokenizer, llm.load(llm.export(model, tokenizer, context=512).buffer)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_64_greedy_tokens_are_those_of_transformers(name):
    model, tokenizer, session = exported(name)
    for text in ("The history of Paris begins", "def quicksort(items):", "東京は日本の"):
        reply = session.generate(text, max_tokens=64)
        list(reply)
        assert reply.tokens == greedy(model, tokenizer.encode(text), 64)
        whole = tokenizer.decode(reply.tokens, skip_special_tokens=True)
        assert reply.text == whole.rstrip("\N{REPLACEMENT CHARACTER}")
    if not tokenizer.chat_template:
        return
    messages, cached = [], 0
    for text in (
        "Why is the sky blue?",
        "Now tell a story about it.",
        "Explain rainbows in detail.",
    ):
        messages.append({"role": "user", "content": text})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = session.chat(messages, max_tokens=64)
        messages.append({"role": "assistant", "content": "".join(reply)})
        assert reply.tokens == greedy(model, prompt, 64)
        assert reply.text == tokenizer.decode(reply.tokens, skip_special_tokens=True)
        assert reply.cached_tokens >= cached
        cached = len(prompt) + len(reply.tokens) - 1


@pytest.mark.slow
@pytest.mark.skipif(not RECORDING.exists(), reason="needs pocketsphinx-testdata")
def test_whisper_transcribes_speech(tmp_path):
    path, name = tmp_path / "whisper.pte", "openai/whisper-tiny"
    whisper_export.export(path)
    assert "young man" in whisper_transcribe.transcribe(path, RECORDING)

    processor = transformers.WhisperProcessor.from_pretrained(name)
    sound = whisper_transcribe.read_sound(RECORDING, 16000)
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    expected = model.generate(features, task="transcribe")[0].tolist()
    loaded = rushlight.load(path)
    whisper_transcribe.tokens_of(loaded, sound[:8000])  # Nothing of this may stay in the state.
    assert whisper_transcribe.tokens_of(loaded, sound) == expected


def test_sound_is_mixed_and_resampled(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    with wave.open(str(tmp_path / "tone.wav"), "w") as file:
        file.setparams((2, 2, 44100, 0, "NONE", ""))
        file.writeframes((tone(44100) * 32768).astype(np.int16).repeat(2).tobytes())
    sound = whisper_transcribe.read_sound(tmp_path / "tone.wav", 16000)
    np.testing.assert_allclose(sound, tone(16000), atol=1e-3)
