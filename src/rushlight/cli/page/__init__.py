"""The page of `inspect --html`. Whatever the file says travels as JSON, and is shown as text."""

import base64
import hashlib
from importlib.resources import files
from pathlib import PurePath
from typing import Any

import jinja2

from rushlight.cli.page.dataflow import Dataflow
from rushlight.cli.summary import port_text, property_text
from rushlight.formats import schema
from rushlight.formats.pte import ProgramFile

_SCRIPTS = ("elements.js", "graph.js", "sizes.js", "memory.js", "page.js")


def render(file: ProgramFile, summary: dict[str, Any]) -> bytes:
    plans = zip(file.program.execution_plan, summary["methods"], strict=True)
    program = summary | {
        "file": PurePath(file.name).name,  # A page gets passed on, so it names no folders.
        "methods": [_method(file, plan, method) for plan, method in plans],
        "properties": [(key, property_text(value)) for key, value in summary["properties"].items()],
    }
    script = "\n".join(map(_asset, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = jinja2.Template(_asset("page.html"), undefined=jinja2.StrictUndefined)
    values = {"style": _asset("page.css"), "script": script, "digest": digest}
    return template.render(program=program, **values).encode()


def _method(file: ProgramFile, plan: schema.ExecutionPlan, method: dict[str, Any]) -> object:
    flow = Dataflow(file, plan, [port["name"] for port in method["inputs"]])
    for step, port in zip(flow.steps, method["inputs"], strict=False):
        step.writes = [port_text(port)]
    info = file.metadata.methods.get(plan.name)
    return {
        **{key: method[key] for key in ("name", "planned_bytes")},
        **{key: list(method[key].items()) for key in ("operators", "delegates")},
        "delegation": info.delegation.lines() if info and info.delegation else [],
        "arenas": plan.non_const_buffer_sizes,
        "length": flow.length,
        "steps": list(map(vars, flow.steps)),
        "order": flow.order(),
        "blocks": list(map(vars, flow.blocks)),
    }


def _asset(name: str) -> str:
    return (files(__name__) / name).read_text("utf-8")
