"""A back end needs code only for the primitives that have no definition."""

import numpy as np
import pytest
import torch

from rushlight.compiler.dtypes import FLOAT32, INT32
from rushlight.compiler.emit.language.table import CODE
from rushlight.compiler.graph import primitives, quantization
from rushlight.compiler.graph.method import Given, Tensor
from rushlight.compiler.graph.primitives import Primitive, complexes, language, maths


def test_the_cpu_has_code_for_just_the_primitives_that_need_it():
    modules = primitives, maths, complexes, quantization
    declared = {each for m in modules for each in vars(m).values() if isinstance(each, Primitive)}
    assert {each for each in declared if each.definition is None} == CODE.keys()


NUMPY = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"lt": np.less, "gt": np.greater, "eq": np.equal, "or": np.bitwise_or},
    **{"neg": np.negative, "abs": np.abs, "shift_left": np.left_shift},
    **{"shift_right": np.right_shift, "where": np.where, "copysign": np.copysign},
    "multiply_add": lambda a, b, c: a * b + c,
    "convert": np.ndarray.astype,
    "bitcast": np.ndarray.view,
}


class Array(language.Value):
    """A second back end, which computes at once and knows nothing of LLVM."""

    def __init__(self, values):
        self.values, self.dtype = values, values.dtype

    def apply(self, operation, *operands):
        if operation.definition:
            return operation.definition(*operands)
        return Array(NUMPY[operation.name](*(getattr(each, "values", each) for each in operands)))


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "erf", "tanh", "sigmoid"])
def test_vector_maths_runs_on_another_back_end(name):
    x = torch.cat([torch.linspace(-20, 20, 999), torch.tensor([0, torch.inf, torch.nan])])
    with np.errstate(all="ignore"):
        ours = getattr(maths, name)(Array(x.numpy())).values
    np.testing.assert_allclose(ours, getattr(torch, name)(x), rtol=2e-6)


def test_a_primitive_called_on_an_expression_gives_its_own_type():
    x = Tensor((), FLOAT32, Given())[()]
    assert primitives.where(x > 0, x, 0.5).dtype == FLOAT32
    assert primitives.convert(x, INT32).dtype == primitives.bitcast(x, INT32).dtype == INT32
