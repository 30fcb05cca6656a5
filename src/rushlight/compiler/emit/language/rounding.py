"""Rounds floats to small integers, in the way that is quickest on each target."""

from rushlight.compiler.dtypes import FLOAT32, INT32, DType, extremes
from rushlight.compiler.emit.language.values import Value, intrinsic
from rushlight.compiler.graph.quantization import ROUNDER, limited_to

_ROUNDER_BITS = 0x4B40_0000
_QUIET = 0x40_0000
"""The bit that every NaN has after arithmetic."""
_WITH_LRINT = ("x86_64", "aarch64")


def _rounded_by_adding(steps: Value, least: Value, greatest: Value) -> Value:
    """Beside `ROUNDER`, a float's bits count in whole numbers."""
    function = steps.function
    if steps.lanes > 1 and function.target.lanes > 1:
        limited = (
            intrinsic("minnum", intrinsic("maxnum", steps, least), greatest)
            if function.target.is_cortex_m
            else limited_to(steps, least, greatest)
        )
        return (limited + ROUNDER).bitcast(INT32) - _ROUNDER_BITS

    # Small processors compare integers sooner than floats. Bits keep the order of positive floats,
    # negative ones lie below them all, and NaN's wrap around to join those.
    def counted(value: Value) -> Value:
        if value.literal is not None:
            return function.constant(round(value.literal), INT32)
        bits = (value + ROUNDER).bitcast(INT32) + _QUIET
        return intrinsic("ssub.sat", bits, _ROUNDER_BITS + _QUIET)

    return intrinsic("smin", intrinsic("smax", counted(steps), counted(least)), counted(greatest))


def narrow(steps: Value, least: Value, greatest: Value, zero: Value, dtype: DType) -> Value:
    lowest, highest = extremes(dtype)
    target = steps.function.target
    if dtype.itemsize < 4 and target.architecture not in _WITH_LRINT:
        whole = _rounded_by_adding(steps, least, greatest)
        return (whole if zero.literal == 0 else whole + zero).astype(dtype)
    limited = limited_to(steps, least, greatest)
    kind = "" if limited.lanes == 1 else f"v{limited.lanes}"
    name = f"llvm.lrint.{kind}i32.{kind}f32"
    whole = steps.function.call(name, limited, returns=INT32, lanes=limited.lanes)
    whole = whole if zero.literal == 0 else whole + zero
    if dtype.itemsize < 4:  # this changes nothing, but it selects the target's saturating packs
        whole = intrinsic("smin", intrinsic("smax", whole, lowest), highest)
    return whole.astype(dtype)


def narrow_number(steps: Value, least: Value, greatest: Value, zero: Value, dtype: DType) -> Value:
    """A Cortex-M rounds steps that are never NaN in one instruction."""
    low, high, function = least.literal, greatest.literal, steps.function
    if not function.target.is_cortex_m or steps.lanes > 1 or low is None or high is None:
        return narrow(steps, least, greatest, zero, dtype)
    whole = function.call("llvm.arm.vcvtr.f32", steps, returns=FLOAT32).bitcast(INT32)
    limited = intrinsic("smin", intrinsic("smax", whole, round(low)), round(high))
    return (limited if zero.literal == 0 else limited + zero).astype(dtype)
