"""From a picture file to a classifier's input."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from os import PathLike
from typing import Any, Self

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from rushlight.errors import FileError, FormatError, InputError

# Pillow opens more, but hands some of those to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
LONGEST_SIDE = 8192
MOST_RESIZED_PIXELS = LONGEST_SIDE**2
_WHITE_IS_ZERO = 0


def open_picture(path: str | PathLike[str]) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, on white where it is transparent."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as file:
            picture = ImageOps.exif_transpose(file)
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a picture in one of {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        reason = getattr(error, "strerror", None) or error
        raise FileError(f"cannot read {path}: {reason}") from error

    if picture.mode.startswith("I;16") or (picture.mode, file.format) == ("I", "PPM"):
        picture = _narrowed(picture, getattr(file, "tag_v2", {}))
    elif picture.mode in ("I", "F"):
        raise InputError(
            f"{path} has signed or 32-bit pixels, whose white is unknown: "
            "save it with 8 or 16 unsigned bits"
        )
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _narrowed(grey: Image.Image, tiff_tags: Mapping[int, Any]) -> Image.Image:
    """Deep grey as 8 bits. Pillow's own conversion clips at 255, and ignores what the file says."""
    deep, (bits, *_) = np.asarray(grey), tiff_tags.get(ExifTags.Base.BitsPerSample, [16])
    levels = (deep >> (bits - 8)).astype(np.uint8)
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        levels = ~levels
    if "transparency" in grey.info:
        levels[deep == grey.info["transparency"]] = 255
    return Image.fromarray(levels)


def _is_side(value: Any) -> bool:
    return type(value) is int and 1 <= value <= LONGEST_SIDE


def _is_factor(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= 1e30


def _list_of(count: int, is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) is list and len(value) == count and all(map(is_item, value))


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "resize": (
        lambda value: _is_side(value) or _list_of(2, _is_side)(value),
        f"one or two sizes from 1 to {LONGEST_SIDE}",
    ),
    "resample": (
        lambda value: value in [kind.name.lower() for kind in Image.Resampling],
        "the name of one of Pillow's filters",
    ),
    "crop": (_list_of(2, _is_side), f"two sizes from 1 to {LONGEST_SIDE}"),
    "channels": (lambda value: value in ("RGB", "BGR"), "RGB or BGR"),
    "scale": (_list_of(3, _is_factor), "three finite numbers"),
    "offset": (_list_of(3, _is_factor), "three finite numbers"),
}


@dataclass(frozen=True)
class PictureSteps:
    """Resize, crop the centre, order the channels, then take `level * scale + offset` in each."""

    resize: int | list[int]  # The shorter side, or height and width.
    resample: str
    crop: list[int]
    channels: str
    scale: list[float]
    offset: list[float]

    @classmethod
    def from_properties(cls, properties: Mapping[str, Any]) -> Self | None:
        """The steps that a file carries, if any, checked since anyone may have written them."""
        if "picture" not in properties:
            return None
        fields = properties["picture"]
        if not isinstance(fields, dict) or fields.keys() != _RULES.keys():
            raise FormatError(f"the model's property 'picture' must hold {', '.join(_RULES)}")
        for name, (is_valid, need) in _RULES.items():
            if not is_valid(fields[name]):
                raise FormatError(f"the model's property 'picture.{name}' must be {need}")
        return cls(**fields)

    def properties(self) -> dict[str, Any]:
        return {"picture": asdict(self)}

    def __call__(self, picture: Image.Image) -> np.ndarray:
        """An RGB picture as a float32 batch of one, channels first."""
        height, width = self._resized(picture)
        picture = picture.resize((width, height), Image.Resampling[self.resample.upper()])
        top, left = (height - self.crop[0]) // 2, (width - self.crop[1]) // 2
        picture = picture.crop((left, top, left + self.crop[1], top + self.crop[0]))
        levels = np.stack([np.asarray(picture.getchannel(name)) for name in self.channels])
        scale, offset = np.array([self.scale, self.offset], np.float32).reshape(2, 1, 3, 1, 1)
        return levels * scale + offset

    def _resized(self, picture: Image.Image) -> list[int]:
        if isinstance(self.resize, list):
            return self.resize
        sides = [self.resize * side // min(picture.size) for side in reversed(picture.size)]
        if sides[0] * sides[1] > MOST_RESIZED_PIXELS:
            raise InputError(f"a {picture.width}x{picture.height} picture is too narrow to resize")
        return sides
