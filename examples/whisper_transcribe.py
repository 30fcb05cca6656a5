"""Print what is said in a 16-bit WAV file, without PyTorch. whisper_export.py writes the model.

python examples/whisper_transcribe.py whisper.pte speech.wav
"""

import sys
import wave

import numpy as np

import rushlight
from rushlight.llm.tokenizer import JsonTokenizer


def read_sound(path, rate):
    """One channel of float32 samples, at `rate` a second."""
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise wave.Error(f"its samples have {8 * file.getsampwidth()} bits, not 16")
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        sound = frames.reshape(-1, file.getnchannels()).mean(1) / 32768
        count = len(sound) * rate // file.getframerate()
    if count not in (0, len(sound)):
        sound = np.fft.irfft(np.fft.rfft(sound, norm="forward"), count, norm="forward")
    return sound[:count].astype(np.float32)


def tokens_of(model, sound):
    """The likeliest tokens for up to 30 seconds of sound, in whichever language is spoken."""
    facts, decode = model.properties, model.methods["decode"]
    model.methods["encode"](np.pad(sound, (0, facts["samples"] - len(sound))))
    logits = decode(np.array([[facts["start"]]]), np.array([0]))
    language = facts["languages"][logits[facts["languages"]].argmax()]
    new, start, said = [language, *facts["task"]], 1, []
    while start + len(new) <= facts["context"]:
        logits = decode(np.array([new]), np.array([start]))
        logits[facts["never"] + ([] if said else facts["never_first"])] = -np.inf
        start, new = start + len(new), [int(logits.argmax())]
        if new == [facts["end"]]:
            break
        said += new
    return said


def transcribe(model_path, sound_path):
    model = rushlight.load(model_path)
    tokenizer = JsonTokenizer.unpack(model.properties["tokenizer"])
    sound, window = read_sound(sound_path, model.properties["rate"]), model.properties["samples"]
    parts = [tokens_of(model, sound[at : at + window]) for at in range(0, len(sound), window)]
    return "".join(map(tokenizer.decode, parts)).strip()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        print("".join(c for c in transcribe(*sys.argv[1:]) if c.isprintable()))
    except (rushlight.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except (wave.Error, EOFError) as error:
        sys.exit(f"error: {sys.argv[2]} is not a 16-bit WAV file: {error}")
