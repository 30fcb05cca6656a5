"""Restate a transformers image processor as steps that run without transformers.

Each family of processors reads the same settings in its own way. So the steps are found by showing
the processor pictures, and kept only if they give its answers.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from rushlight.errors import ExportError
from rushlight.preprocessing.pictures import PictureSteps

# Landscape, portrait, and smaller than any model's input.
_PROBE_SIZES = ((611, 457), (383, 530), (31, 45))
_IMAGENET_CROP_SHARE = 224 / 256


def picture_steps(processor: Any) -> PictureSteps:
    def process(picture: Image.Image) -> np.ndarray:
        return processor(picture, return_tensors="np")["pixel_values"]

    random = np.random.default_rng(0)
    probes = [Image.fromarray(random.integers(0, 256, (*s, 3), np.uint8)) for s in _PROBE_SIZES]
    answers = [process(probe) for probe in probes]
    shape = answers[0].shape
    if shape[:2] == (1, 3) and len(shape) == 4 and all(a.shape == shape for a in answers):
        black, white, red = (
            process(Image.new("RGB", (64, 64), colour))[0, :, shape[2] // 2, shape[3] // 2]
            for colour in ("black", "white", "red")
        )
        for resize in _possible_resizes(processor):
            steps = PictureSteps(
                resize=resize,
                resample=Image.Resampling(processor.resample).name.lower(),
                crop=list(shape[2:]),
                channels="BGR" if red[0] == black[0] else "RGB",
                scale=((white - black) / 255).tolist(),
                offset=black.tolist(),
            )
            pairs = zip(probes, answers, strict=True)
            if all(np.allclose(steps(probe), answer, atol=1e-4) for probe, answer in pairs):
                return steps
    raise ExportError(
        f"{type(processor).__name__} does something other than resize to a fixed size, crop and "
        "normalise; export the model from file.py:function, and preprocess its input yourself"
    )


def _possible_resizes(processor: Any) -> Iterator[int | list[int]]:
    size = processor.size or {}
    height, width = (size.get("shortest_edge") or size.get(side) for side in ("height", "width"))
    if height and width:
        # Some enlarge the picture first, so that the crop is a set share of it.
        for share in (1, getattr(processor, "crop_pct", None) or _IMAGENET_CROP_SHARE):
            yield [int(height / share), int(width / share)]
            yield int(height / share)
