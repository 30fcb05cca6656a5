"""The running side of a Neutron delegate whose body is its TFLite graph."""

from typing import Any

from rushlight.backends.nxp.payload import HEADER_KEY, HEADERS, split_payload
from rushlight.backends.tflite.host import Function, by_key, interpreted


def load(payload: bytes, compile_specs: list[Any]) -> Function:
    form = by_key(compile_specs).get(HEADER_KEY, b"").decode() or HEADERS[0]
    layouts, model = split_payload(form, bytes(payload))
    return interpreted(model, layouts)
