"""Runs a function or a module both through Rushlight and eagerly, and compares the results."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import rushlight
from rushlight.compiler.target import host_targets

TARGET_NAMES = [target.name for target in host_targets()]
_TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float64: 1e-9}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(model, *inputs, dynamic=None, **options):
    """The bytes of a program. `dynamic` has, for each input, a dict from axis to `Dim`, or None."""
    if not isinstance(model, torch.nn.Module):
        model, dynamic = Function(model), dynamic and (tuple(dynamic),)
    return rushlight.export(model.eval(), inputs, dynamic_shapes=dynamic, **options).buffer


def assert_matches(actual, expected, tolerance=None, least_scale=0.0):
    """Floats may differ by a share of the largest finite value; NaN and infinities must agree."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"result {number}"
            continue
        theirs, allowed = theirs.detach(), 0.0
        if theirs.numel() and (theirs.is_floating_point() or theirs.is_complex()):
            largest = max(theirs.abs().nan_to_num(0, 0, 0).max().item(), least_scale)
            allowed = largest * (tolerance or _TOLERANCE.get(theirs.real.dtype, 1e-5))
        torch.testing.assert_close(
            torch.as_tensor(ours),
            theirs,
            rtol=0,
            atol=allowed,
            equal_nan=True,
            msg=lambda text, number=number: f"result {number}: {text}",
        )


def check(model, *inputs, dynamic=None, also=(), targets=(None,), tolerance=None, **options):
    """Compare on `inputs` and on each tuple in `also`, and return the loaded model."""
    program = exported(model, *inputs, dynamic=dynamic, **options)
    for target in targets:
        loaded, eager = rushlight.load(program, target=target), copy.deepcopy(model)
        for given in (inputs, *also):
            ours, theirs = (tree_map_only(torch.Tensor, torch.clone, given) for _ in range(2))
            with torch.no_grad():
                assert_matches(loaded(*ours), eager(*theirs), tolerance)
            assert_matches(ours, theirs, tolerance)
    return loaded
