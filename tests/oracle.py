"""Runs a function or a module both through Rushlight and eagerly, and compares the results."""

import copy

import torch
from closeness import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import rushlight
from rushlight.compiler.processors import host_targets

TARGET_NAMES = [target.name for target in host_targets()]
_TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float64: 1e-9}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(model, *inputs, dynamic=None, verify=False, **options):
    """The bytes of a program. `dynamic` has, for each input, a dict from axis to `Dim`, or None.

    The tests compare with PyTorch themselves, and the export's own check would double their time.
    """
    if not isinstance(model, torch.nn.Module):
        model, dynamic = Function(model), dynamic and (tuple(dynamic),)
    return rushlight.export(
        model.eval(), inputs, dynamic_shapes=dynamic, verify=verify, **options
    ).buffer


def assert_matches(actual, expected, tolerance=None, least_scale=0.0):
    """Floats may differ by `tolerance` of their own size or of their tensor's ordinary scale."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"result {number}"
            continue
        share = tolerance or _TOLERANCE.get(theirs.dtype.to_real(), 1e-5)
        ours, theirs = torch.as_tensor(ours).detach(), theirs.detach()
        assert_close(ours, theirs, share, share, least_scale, f"result {number}")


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
