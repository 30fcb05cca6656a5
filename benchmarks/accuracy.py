"""How close quantized files come to the float model on real data, beside ExecuTorch's quantizer."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import click
import numpy as np
import torch
from PIL import Image
from torch.nn import functional

import rushlight
from benchmarks import digits, int8, tables
from benchmarks.engines import ENGINES, OURS
from benchmarks.int8 import Inputs
from benchmarks.models import build
from benchmarks.workspace import note

WRITERS = {OURS: int8.write_rushlight, "executorch": int8.write_executorch}
CALIBRATION_PICTURES = ["astronaut.png", "coffee.png", "brick.png", "coins.png", "ihc.png"]
TEST_PICTURES = ["chelsea.png", "rocket.jpg", "motorcycle_left.png", "camera.png", "grass.png"]
TEST_PICTURES += ["retina.jpg", "hubble_deep_field.jpg", "clock_motion.png"]
LICENCES = Path("/usr/share/common-licenses")


class Trial(NamedTuple):
    module: torch.nn.Module
    calibration: Sequence[Inputs]
    tests: Sequence[Inputs]
    # From the answers and the float model's to figures, in each of which more is better.
    score: Callable[[torch.Tensor, torch.Tensor], dict[str, float]]


def _decibels(answers: torch.Tensor, expected: torch.Tensor) -> float:
    return float(20 * (expected.norm() / (answers - expected).norm()).log10())


def _percentage(matches: torch.Tensor) -> float:
    return float(100 * matches.double().mean())


def _classifier_scores(answers: torch.Tensor, expected: torch.Tensor) -> dict[str, float]:
    # A shift of all of a picture's logits changes nothing.
    centred = (each - each.mean(1, keepdim=True) for each in (answers, expected))
    return {
        "same first choice, %": _percentage(answers.argmax(1) == expected.argmax(1)),
        "logits, dB": _decibels(*centred),
    }


def _digits(start: int) -> Trial:
    """Trained on 1,000 of the pictures from `start` on, and tested on the other 797."""
    images, labels = (torch.from_numpy(each).roll(-start, 0) for each in digits.shuffled())
    module = digits.network()
    optimizer = torch.optim.Adam(module.parameters(), 3e-3)
    for batch in [*torch.arange(1000).split(50)] * 15:
        optimizer.zero_grad()
        functional.cross_entropy(module(images[batch]), labels[batch]).backward()
        optimizer.step()

    def score(answers: torch.Tensor, expected: torch.Tensor) -> dict[str, float]:
        right = _percentage(answers.argmax(1) == labels[1000:])
        return {"right, %": right} | _classifier_scores(answers, expected)

    samples = [(image,) for image in images.split(1)]
    return Trial(module.eval(), samples[:100], samples[1000:], score)


def _crops(names: list[str], count: int) -> list[Inputs]:
    random, crops = np.random.default_rng(0), []
    for name in names:
        picture = Image.open(str(files("skimage") / "data" / name)).convert("RGB")
        for _ in range(count):
            side = int(min(picture.size) * random.uniform(0.5, 1))
            left, top = (int(random.integers(size - side + 1)) for size in picture.size)
            crop = picture.crop((left, top, left + side, top + side)).resize((224, 224))
            levels = (np.asarray(crop) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
            crops.append(torch.from_numpy(levels.transpose(2, 0, 1)[None].copy()).float())
    return [(crop,) for crop in crops]


def _resnet50() -> Trial:
    calibration, tests = _crops(CALIBRATION_PICTURES, 6), _crops(TEST_PICTURES, 25)
    return Trial(build("resnet50")[0], calibration, tests, _classifier_scores)


def _sentences(*licences: str) -> list[Inputs]:
    from transformers import AutoTokenizer

    texts = (LICENCES.joinpath(name).read_text() for name in licences)
    pieces = (" ".join(part.split()) for text in texts for part in re.split(r"(?<=\.)\s", text))
    sentences = [piece for piece in pieces if len(piece.split()) >= 8]
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = tokenizer(
        sentences, padding="max_length", truncation=True, max_length=64, return_tensors="pt"
    )
    return list(zip(tokens.input_ids.split(1), tokens.attention_mask.split(1), strict=True))


def _minilm() -> Trial:
    samples = _sentences("GPL-3", "Apache-2.0", "MPL-2.0")

    def score(*states: torch.Tensor) -> dict[str, float]:
        mask = torch.cat([mask for _, mask in samples[1:]])[..., None]
        embeddings = [functional.normalize((each * mask).sum(1)) for each in states]
        nearest = [(each @ each.T).fill_diagonal_(-1).argmax(1) for each in embeddings]
        return {
            "same nearest sentence, %": _percentage(nearest[0] == nearest[1]),
            "embeddings, dB": _decibels(*embeddings),
        }

    return Trial(build("minilm")[0], samples[:1], samples[1:], score)


# One picture decides a single digits trial, so that model's figures are the means of five.
TRIALS: dict[str, list[Callable[[], Trial]]] = {
    "digits": [partial(_digits, start) for start in range(0, 1797, 360)],
    "resnet50": [_resnet50],
    "minilm": [_minilm],
}


def _answers(engine: str, path: Path, tests: Sequence[Inputs]) -> torch.Tensor:
    arrays = [x.numpy().copy() for x in tests[0]]
    call, answers = ENGINES[engine].bind(str(path), 1, arrays), []
    for test in tests:
        for array, x in zip(arrays, test, strict=True):
            array[...] = x
        answers.append(torch.as_tensor(call()).clone())
    return torch.cat(answers)


def _scores(model: str, trial: Trial, work: Path) -> list[dict[str, float]]:
    """The float model's, then each engine's."""
    with torch.no_grad():
        expected = torch.cat([trial.module(*test) for test in trial.tests])
    scores = [trial.score(expected, expected)]
    for engine, write in WRITERS.items():
        path = work / f"{model}.accuracy.{engine}.pte"
        # Training may end elsewhere on another run, so that file is never reused.
        if engine == OURS or model == "digits" or not path.exists():
            write(trial.module, trial.calibration[0], path, trial.calibration)  # type: ignore[operator]
        scores.append(trial.score(_answers(engine, path, trial.tests), expected))
    return scores


def _int4_scores(work: Path) -> list[dict[str, float]]:
    """MiniLM's, without calibration and then with sentences of other texts."""
    trial, path, scores = _minilm(), work / "minilm.accuracy.int4.pte", []
    with torch.no_grad():
        expected = torch.cat([trial.module(*test) for test in trial.tests])
    for samples in (None, _sentences("GFDL-1.3", "Artistic")):
        program = rushlight.export(
            trial.module, trial.tests[0], quantize="int4", calibration=samples
        )
        program.save(path)
        scores.append(trial.score(_answers(OURS, path, trial.tests), expected))
    return scores


@click.command()
@click.option("-m", "--model", "models", type=click.Choice(list(TRIALS)), multiple=True)
@click.option(
    "--work",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/benchmarks",
    show_default=True,
    help="Where ExecuTorch's files are kept for the next run.",
)
def main(models: Sequence[str], work: Path) -> None:
    """Quantize with Rushlight and with XNNPACKQuantizer, and run each file on its own runtime."""
    work.mkdir(parents=True, exist_ok=True)
    table = tables.figures_table("int8 against float32", ["model", "figure", "float32", *WRITERS])
    for model in models or TRIALS:
        note(f"Quantizing {model}")
        runs = [_scores(model, make(), work) for make in TRIALS[model]]
        for figure in runs[0][0]:
            means = (mean(each[figure] for each in column) for column in zip(*runs, strict=True))
            table.add_row(model, figure, *(f"{each:.2f}" for each in means))
    shown = [table]
    if "minilm" in (models or TRIALS):
        note("Quantizing minilm to int4")
        plain, calibrated = _int4_scores(work)
        headings = ["model", "figure", "no calibration", "calibration"]
        shown.append(tables.figures_table("int4 against float32", headings))
        for figure in plain:
            shown[-1].add_row("minilm", figure, f"{plain[figure]:.2f}", f"{calibrated[figure]:.2f}")
    tables.show(shown)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.accuracy")
