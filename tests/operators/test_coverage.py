"""No operator of Core ATen or of ExecuTorch's portable library is missing."""

import re
from importlib.util import find_spec
from pathlib import Path

import torch
from operators import table

from rushlight.compiler.graph.operators import OPERATORS
from rushlight.exir.emit.out_variants import out_variant

aten = torch.ops.aten

# These ask about or change a tensor's storage, so tracing resolves them and no file names them.
_ABOUT_STORAGE = {
    "aten::empty_strided",
    "aten::resize_",
    "aten::sym_is_contiguous",
    "aten::sym_storage_offset",
    "aten::sym_stride.int",
}


def name_in_files(operator):
    if operator.is_view:
        operator = getattr(getattr(aten, f"{operator._opname}_copy"), operator._overloadname)
    return (out_variant(operator) or operator).name()


def test_every_core_aten_operator_is_implemented():
    core = []
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and name not in _ABOUT_STORAGE:
            operator = getattr(getattr(aten, packet), overload or "default")
            core += [operator] if torch.Tag.core in operator.tags else []
    assert len(core) > 180
    assert not {name_in_files(each) for each in core}.difference(OPERATORS)


def test_every_portable_operator_is_implemented():
    (root, *_) = find_spec("executorch").submodule_search_locations
    text = "".join(
        (Path(root) / "kernels" / "portable" / name).read_text()
        for name in ("functions.yaml", "custom_ops.yaml")
    )
    listed = re.findall(r"^- (?:op|func): ([\w:.]+)", text, re.MULTILINE)
    names = {name if "::" in name else f"aten::{name}" for name in listed}
    assert len(names) > 200
    # A file holds only out variants, and `allclose.out` is that of this one.
    assert names.difference(OPERATORS) == {"aten::allclose.Tensor"}


def test_the_documented_table_is_current():
    assert table.PAGE.read_text() == table.updated_page(), "run python tests/operators/table.py"
