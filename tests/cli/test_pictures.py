"""Preprocessing against transformers' own, and pictures as people have them."""

import json

import numpy as np
import pytest
import transformers
from PIL import ExifTags, Image

from rushlight.errors import Error, ExportError, FormatError, InputError
from rushlight.preprocessing.labels import Labels
from rushlight.preprocessing.pictures import PictureSteps, open_picture
from rushlight.sources.image_processors import picture_steps

STEPS = PictureSteps(32, "bilinear", [24, 24], "RGB", [1, 1, 1], [0, 0, 0])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Beit", {}),
        ("Bit", {}),
        ("CLIP", {}),
        ("ConvNext", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 97}, "crop_pct": 0.95}),
        ("DeiT", {}),
        ("DeiT", {"size": {"height": 30, "width": 51}, "crop_size": {"height": 41, "width": 40}}),
        ("EfficientNet", {}),
        ("EfficientNet", {"rescale_offset": True, "do_center_crop": True, "resample": 0}),
        ("Levit", {}),
        ("MobileNetV1", {}),
        ("MobileNetV2", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("PoolFormer", {}),
        ("Siglip", {}),
        ("ViT", {}),
        ("ViT", {"size": {"height": 40, "width": 72}, "do_normalize": False, "resample": 1}),
        ("ViT", {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]}),
    ],
)
def test_steps_give_the_processors_answer(cat, family, settings):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    stored = json.loads(json.dumps(picture_steps(processor).properties()))
    steps = PictureSteps.from_properties(stored)
    for size in [cat.size, (300, 451), (224, 224), (1001, 333), (17, 90), (1, 1)]:
        picture = cat.resize(size)
        expected = processor(picture, return_tensors="np")["pixel_values"]
        np.testing.assert_allclose(steps(picture), expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("Perceiver", {}), ("TextNet", {}), ("Siglip2", {}), ("ViT", {"do_resize": False})],
)
def test_other_processors_are_refused(family, settings):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    with pytest.raises(ExportError, match=rf"{family}.*file\.py:function"):
        picture_steps(processor)


def reopened(picture, path, **options):
    picture.save(path, **options)
    return np.asarray(open_picture(path))


@pytest.mark.parametrize(
    ("mode", "name"),
    [("RGB", "a.bmp"), ("RGB", "a.ppm"), ("RGBA", "a.png"), ("CMYK", "a.tiff")],
)
def test_colour_modes(cat, tmp_path, mode, name):
    np.testing.assert_array_equal(reopened(cat.convert(mode), tmp_path / name), cat)


@pytest.mark.parametrize(
    ("mode", "name"), [("RGB", "a.jpg"), ("CMYK", "a.jpg"), ("RGB", "a.webp"), ("RGB", "a.avif")]
)
def test_lossy_formats(cat, tmp_path, mode, name):
    result = reopened(cat.convert(mode), tmp_path / name, quality=95)
    assert np.abs(result - np.asarray(cat, float)).mean() < 2


@pytest.mark.parametrize(
    ("mode", "name"),
    [("L", "a.png"), ("LA", "a.png"), ("1", "a.png"), ("P", "a.png"), ("P", "a.gif")],
)
def test_grey_and_paletted(cat, tmp_path, mode, name):
    picture = cat.convert(mode)
    np.testing.assert_array_equal(reopened(picture, tmp_path / name), picture.convert("RGB"))


@pytest.mark.parametrize(
    ("dtype", "name"), [("<u2", "a.png"), ("<u2", "a.pgm"), ("<u2", "a.tiff"), (">u2", "a.tiff")]
)
def test_sixteen_bits(cat, tmp_path, dtype, name):
    grey = cat.convert("L")
    deep = Image.fromarray((np.asarray(grey, np.uint16) * 257).astype(dtype))
    np.testing.assert_array_equal(reopened(deep, tmp_path / name), grey.convert("RGB"))


def test_sixteen_bits_may_be_inverted_or_transparent(tmp_path):
    deep = Image.fromarray(np.array([[0, 0x4000, 0x4001]], np.uint16))
    inverted = {"tiffinfo": {ExifTags.Base.PhotometricInterpretation: 0}}
    assert reopened(deep, tmp_path / "a.tiff", **inverted)[0, :, 0].tolist() == [255, 191, 191]
    assert reopened(deep, tmp_path / "a.png", transparency=0x4000)[0, :, 0].tolist() == [0, 255, 64]


@pytest.mark.parametrize("mode", ["I", "F"])
def test_thirty_two_bits_are_ambiguous(cat, tmp_path, mode):
    with pytest.raises(InputError, match="32-bit"):
        reopened(cat.convert(mode), tmp_path / "a.tiff")


def test_transparency_shows_white(tmp_path):
    assert (reopened(Image.new("RGBA", (3, 2), (9, 9, 9, 0)), tmp_path / "a.png") == 255).all()
    assert (reopened(Image.new("P", (3, 2)), tmp_path / "a.gif", transparency=0) == 255).all()


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
@pytest.mark.parametrize(
    ("orientation", "stored_as"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_exif_orientation(cat, tmp_path, name, orientation, stored_as):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    turned = cat.transpose(Image.Transpose[stored_as])
    np.testing.assert_array_equal(reopened(turned, tmp_path / name, exif=exif), cat)


def test_bad_files_are_named(cat, tmp_path):
    cat.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:5000])
    (tmp_path / "text.jpg").write_text("hello")
    (tmp_path / "huge.ppm").write_bytes(b"P6 100000 100000 255 ")
    causes = {"cut.jpg": "truncated", "text.jpg": "not a picture", "absent.jpg": "No such file"}
    for name, cause in (causes | {"huge.ppm": "exceeds limit"}).items():
        with pytest.raises(Error, match=f"{name}.*{cause}"):
            open_picture(tmp_path / name)


def test_a_sliver_is_not_enlarged_without_limit():
    with pytest.raises(InputError, match="1x1000000"):
        STEPS(Image.new("RGB", (1, 1_000_000)))


@pytest.mark.parametrize("field", list(vars(STEPS)))
@pytest.mark.parametrize(
    "value",
    [None, True, 0, 10**9, 2.5, "x", {}, [], [1], [-1, 1], [[1], 1, 1], [float("nan")] * 3],
    ids=repr,
)
def test_bad_steps_are_refused(field, value):
    with pytest.raises(FormatError, match=f"picture.{field}"):
        PictureSteps.from_properties({"picture": vars(STEPS) | {field: value}})


@pytest.mark.parametrize("fields", [None, [], {}, vars(STEPS) | {"rotate": 90}])
def test_missing_and_unknown_steps_are_refused(fields):
    with pytest.raises(FormatError, match="must hold resize"):
        PictureSteps.from_properties({"picture": fields})


@pytest.mark.parametrize(
    "properties",
    [{"labels": value} for value in (None, "ab", [], [1], {"a": "b"})]
    + [{"labels": ["a"], "multi_label": "yes"}],
)
def test_bad_labels_are_refused(properties):
    with pytest.raises(FormatError, match="label"):
        Labels.from_properties(properties)


def test_probabilities():
    logits = np.log([[1, 4, 3]])
    assert Labels(list("abc")).best(logits + 1000, 2) == [
        ("b", pytest.approx(4 / 8)),
        ("c", pytest.approx(3 / 8)),
    ]
    assert Labels(list("abc"), multi_label=True).best(logits, 1) == [("b", pytest.approx(4 / 5))]
