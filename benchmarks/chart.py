"""The race as an SVG picture, in colours that read on both light and dark pages."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from benchmarks.race import Heat, mean_ratios

_PEERS = {
    "executorch": ("ExecuTorch", "#d9730d"),
    "onnxruntime": ("ONNX Runtime", "#2f81e8"),
    "openvino": ("OpenVINO", "#239a6b"),
}
_INK = "#757d87"
_LABELS, _PANEL, _BARS = 140, 195, 150
_BAR, _GAP, _HEADING, _TITLE = 11, 9, 54, 30
_LONGEST = 4
"""A longer bar is cut at this ratio, and keeps its figure."""


def draw(races: dict[str, dict[int, list[Heat]]]) -> str:
    """A panel for each precision and thread count, side by side."""
    panels = {
        f"{precision}, {threads} thread{'s' * (threads > 1)}": heats
        for precision, by_threads in races.items()
        for threads, heats in by_threads.items()
    }
    models = [heat.model.replace("_", " ") for heat in next(iter(panels.values()))]
    pitch, top = len(_PEERS) * _BAR + _GAP, _HEADING + _TITLE
    bottom = top + pitch * (len(models) + 1)
    width, height = max(_LABELS + _PANEL * len(panels), 640), bottom + 18
    style = {"font-family": "system-ui, sans-serif", "font-size": "13", "fill": _INK}
    svg = Element("svg", style, xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    heading = "Each peer's time as a multiple of Rushlight's. Past the line, Rushlight is faster."
    SubElement(svg, "title").text = heading
    _text(svg, 0, 16, heading, font_weight="600")
    for number, (name, colour) in enumerate(_PEERS.values()):
        _add(svg, "rect", x=130 * number, y=29, width=12, height=12, fill=colour)
        _text(svg, 130 * number + 18, 40, name)
    _text(svg, 130 * len(_PEERS), 40, f"Bars stop at {_LONGEST}x")
    for row, model in enumerate([*models, "geometric mean"]):
        weight = "600" if row == len(models) else "400"
        _text(
            svg, _LABELS - 8, top + row * pitch + 21, model, text_anchor="end", font_weight=weight
        )
    for number, (title, heats) in enumerate(panels.items()):
        left = _LABELS + number * _PANEL
        _text(svg, left, top - 10, title, font_weight="600")
        line = left + _BARS / _LONGEST
        for row, ratios in enumerate([*(heat.ratios() for heat in heats), mean_ratios(heats)]):
            _bars(svg, left, top + row * pitch, [ratios.get(peer, math.nan) for peer in _PEERS])
        _add(svg, "line", x1=line, x2=line, y1=top - 4, y2=bottom, stroke=_INK)
        _text(svg, line, bottom + 13, "1x", text_anchor="middle", font_size="11")
    indent(svg)
    return tostring(svg, "unicode") + "\n"


def _bars(svg: Element, left: float, top: float, ratios: Sequence[float]) -> None:
    for number, (ratio, (_, colour)) in enumerate(zip(ratios, _PEERS.values(), strict=True)):
        if not math.isnan(ratio):
            y, length = top + number * _BAR, round(min(ratio, _LONGEST) / _LONGEST * _BARS, 1)
            _add(svg, "rect", x=left, y=y, width=length, height=_BAR - 2, fill=colour)
            clear = max(length, _BARS / _LONGEST) + 4  # of the line
            _text(svg, left + clear, y + _BAR - 2, f"{ratio:.2f}", font_size="11")


def _add(parent: Element, tag: str, **attributes: object) -> Element:
    return SubElement(parent, tag, {k.replace("_", "-"): str(v) for k, v in attributes.items()})


def _text(parent: Element, x: float, y: float, text: str, **attributes: object) -> None:
    _add(parent, "text", x=x, y=y, **attributes).text = text
