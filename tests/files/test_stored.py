"""Files as they were once written. Every later release must open them: never write them again.

`language.pte` is a random Llama. The others hold one small convolutional network, and are from
release 0.1.0. The answers are PyTorch's.
"""

from pathlib import Path

import numpy as np
import pytest

import rushlight
from rushlight import llm
from rushlight.errors import InputError

STORED = Path(__file__).with_name("stored")
ANSWERS = dict(np.load(STORED / "answers.npz"))


@pytest.mark.parametrize(
    ("name", "tolerance"), [("external.pte", 1e-5), ("xnnpack.pte", 1e-5), ("int8.pte", 0.02)]
)
def test_a_network(name, tolerance):
    scores = rushlight.load(STORED / name)(ANSWERS["picture"])
    np.testing.assert_allclose(scores, ANSWERS["scores"], atol=tolerance)


def test_metadata_of_version_1_and_state():
    assert b'{"version":1,' in (STORED / "plain.pte").read_bytes()
    model, picture = rushlight.load(STORED / "plain.pte"), ANSWERS["picture"]
    assert model.properties == {"labels": ["a", "b", "c"]}
    np.testing.assert_allclose(model(picture=picture)["scores"], ANSWERS["first_call"], atol=1e-5)
    np.testing.assert_allclose(model(picture[:2])["scores"], ANSWERS["second_call"], atol=1e-5)
    with pytest.raises(InputError, match="must be from 1 to 8"):
        model(picture[:0])


def test_a_language_model():
    session, answers = llm.load(STORED / "language.pte"), np.load(STORED / "language.npz")
    ids = answers["ids"].tolist()
    assert session.tokenizer.encode("Hello") == ids
    np.testing.assert_allclose(session.feeder.feed(ids, 0)[-1], answers["logits"], atol=1e-4)
    last = ids[-1]
    for position, expected in enumerate(answers["following"], len(ids) - 1):
        last = int(session.feeder.feed([last], position).argmax())
        assert last == expected
