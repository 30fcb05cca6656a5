import json

import pytest

from rushlight.errors import FormatError, InputError
from rushlight.formats.metadata import Extent, InputInfo, Metadata, MethodInfo, Range

INPUTS = [InputInfo("ids", [1, Extent("n", 4, -1)]), InputInfo("alpha", None)]
METADATA = Metadata(
    {"forward": MethodInfo(INPUTS, {"n": Range(2, 8)}, ["", "encoder.0"])},
    {"labels": ["猫"], "mean": [0.5, None]},
)


def test_round_trip():
    assert Metadata.from_bytes(memoryview(METADATA.to_bytes()), "model.pte") == METADATA


def test_unknown_keys_are_ignored():
    document = json.loads(METADATA.to_bytes())
    document["later"] = document["methods"]["forward"]["later"] = 1
    assert Metadata.from_bytes(json.dumps(document).encode(), "model.pte") == METADATA


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"version":1', b'"version":2', "newer Rushlight"),
        (b'"scale":4', b'"scale":4.5', r"inputs\[0\]\.shape\[1\]\.scale cannot be 4\.5"),
        (b'"minimum":2', b'"minimum":true', "minimum cannot be True"),
        (b'"name"', b'"mane"', "lacks name"),
        (b'"encoder.0"', b"0", r"modules\[1\] cannot be 0"),
        (b'"ids"', b'"\xff"', "damaged"),
        (b"}}", b"}", "damaged"),
        pytest.param(b"0.5", b"[" * 100_000, "damaged", id="nested"),
    ],
)
def test_faults_are_named(old, new, cause):
    with pytest.raises(FormatError, match=rf"model\.pte .*{cause}"):
        Metadata.from_bytes(METADATA.to_bytes().replace(old, new), "model.pte")


@pytest.mark.parametrize("value", [object(), float("nan")])
def test_properties_must_be_json(value):
    with pytest.raises(InputError, match="must be JSON"):
        Metadata(properties={"value": value}).to_bytes()
