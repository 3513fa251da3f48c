"""Arithmetic, comparisons, conversions and mathematical functions, with XLA's results at the edges."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._backend.syntax import names, types
from mini_jax._core import dtypes
from mini_jax._core.types import ShapedArray
from mini_jax._ops.arithmetic import round_p
from mini_jax._staged.checkpoint import name_p
from mini_jax.experimental.pallas._triton import bounds, forms
from mini_jax.experimental.pallas._triton.rules import apply, rule
from mini_jax.experimental.pallas._triton.shapes import broadcast, convert
from mini_jax.experimental.pallas._triton.writer import NeedsLoop, Value, Writer
from mini_jax.lax._special import lgamma_p

# The instruction for floats, for signed integers, and for unsigned ones and booleans.
_INSTRUCTIONS = {
    ops.add: ("addf", "addi", "addi"),
    ops.sub: ("subf", "subi", "subi"),
    ops.mul: ("mulf", "muli", "muli"),
    ops.div: ("divf", "divsi", "divui"),
    ops.rem: (None, "remsi", "remui"),
    ops.max: ("maximumf", "maxsi", "maxui"),
    ops.min: ("minimumf", "minsi", "minui"),
    ops.and_: (None, "andi", "andi"),
    ops.or_: (None, "ori", "ori"),
    ops.xor: (None, "xori", "xori"),
    ops.shift_left: (None, "shli", "shli"),
    ops.shift_right_logical: (None, "shrui", "shrui"),
    ops.shift_right_arithmetic: (None, "shrsi", "shrsi"),
    ops.eq: ("cmpf oeq,", "cmpi eq,", "cmpi eq,"),
    ops.ne: ("cmpf une,", "cmpi ne,", "cmpi ne,"),
    ops.lt: ("cmpf olt,", "cmpi slt,", "cmpi ult,"),
    ops.le: ("cmpf ole,", "cmpi sle,", "cmpi ule,"),
    ops.gt: ("cmpf ogt,", "cmpi sgt,", "cmpi ugt,"),
    ops.ge: ("cmpf oge,", "cmpi sge,", "cmpi uge,"),
}
_SHIFTS = (ops.shift_left, ops.shift_right_logical, ops.shift_right_arithmetic)
_SAME_NAME = """acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor log log10 log1p
    log2 nextafter pow rsqrt sin sinh sqrt tan tanh"""
# The functions of NVIDIA's libdevice, by their names for float64.
_LIBRARY = {getattr(ops, name): name for name in _SAME_NAME.split()}
_LIBRARY |= {ops.erf_inv: "erfinv", ops.rem: "fmod", lgamma_p: "lgamma"}


def _instruction(w: Writer, primitive: Any, out: ShapedArray, x: Value, y: Value) -> Value:
    """Writes an instruction as it is, with whatever it does at the edges."""
    name = _INSTRUCTIONS[primitive][{"f": 0, "i": 1}.get(x.aval.kind, 2)]
    pair = [broadcast(w, z, out.shape) for z in (x, y)]
    return w.op(f"arith.{name} {names(pair)} : {pair[0].type}", out.shape, out.dtype)


def _library_call(w: Writer, symbol: str, out: ShapedArray, operands: Sequence[Value]) -> Value:
    operands = [broadcast(w, x, out.shape) for x in operands]
    where = f'{{libname = "", libpath = "", pure = true, symbol = "__nv_{symbol}"}}'
    text = f"tt.extern_elementwise {names(operands)} {where} : ({types(operands)}) -> {w.fresh(out).type}"
    return w.op(text, out.shape, out.dtype)


def _is_narrow(x: Value) -> bool:
    return x.aval.kind == "f" and x.dtype.itemsize < 4


def _in_float32(w: Writer, primitive: Any, out: ShapedArray, operands: Sequence[Value], **params: Any) -> Value:
    return convert(w, apply(w, primitive, *[convert(w, x, dtypes.float32) for x in operands], **params), out.dtype)


@rule(*_LIBRARY, round_p)
def _function(w: Writer, primitive: Any, out: ShapedArray, *operands: Value, **params: Any) -> Value:
    if _is_narrow(operands[0]):
        if primitive is ops.nextafter:
            raise NeedsLoop(f"It uses nextafter in {out.dtype}, which has no Triton form here.")
        return _in_float32(w, primitive, out, operands, **params)
    name = _LIBRARY.get(primitive) or ("rint" if params["rounding_method"] else "round")
    return _library_call(w, name + "f" * (out.dtype == dtypes.float32), out, operands)


def _divide(w: Writer, primitive: Any, out: ShapedArray, x: Value, y: Value) -> Value:
    """Dividing by 0, or the lowest integer by -1, is undefined in Triton and has a result in XLA."""
    by_zero = unsafe = apply(w, ops.eq, y, 0)
    if out.kind == "i":
        is_lowest = apply(w, ops.eq, x, dtypes.extreme(x.dtype, False))
        unsafe = apply(w, ops.or_, by_zero, apply(w, ops.and_, is_lowest, apply(w, ops.eq, y, -1)))
    if y.shape:  # Spare lanes divide too, and the bounds say nothing of those.
        unsafe = apply(w, ops.or_, unsafe, apply(w, ops.eq, w.fresh(y, y.name), 0))
    result = _instruction(w, primitive, out, x, apply(w, ops.select_n_p, unsafe, y, 1))
    return apply(w, ops.select_n_p, by_zero, result, x if primitive is ops.rem else w.constant(-1, x.dtype))


def _shift(w: Writer, primitive: Any, out: ShapedArray, x: Value, count: Value) -> Value:
    """A shift by the width or more is undefined in Triton, and in XLA moves every bit out."""
    last, count = dtypes.bits(x.dtype) - 1, convert(w, count, dtypes.integer(dtypes.bits(x.dtype), False))
    result = _instruction(w, primitive, out, x, apply(w, ops.min, count, last))
    if primitive is ops.shift_right_arithmetic:
        return result
    return apply(w, ops.select_n_p, apply(w, ops.gt, count, last), result, 0)


def _by_comparing(w: Writer, primitive: Any, x: Value, y: Value) -> Value:
    """`max` or `min` of float64, which has no instruction that keeps NaN. Triton's own form is slow to compile."""
    beats, of_zeros = (ops.gt, ops.and_) if primitive is ops.max else (ops.lt, ops.or_)
    wins = apply(w, ops.or_, apply(w, beats, x, y), apply(w, ops.ne, x, x))
    tie = bitcast(w, apply(w, of_zeros, bitcast(w, x, dtypes.int64), bitcast(w, y, dtypes.int64)), x.dtype)
    return apply(w, ops.select_n_p, apply(w, ops.eq, x, y), apply(w, ops.select_n_p, wins, y, x), tie)


def _unchanged(primitive: Any, x: Value, y: Value) -> Value | None:
    """Returns the operand that an operation on integers or booleans is sure to give."""
    primitive = {ops.and_: ops.min, ops.or_: ops.max}.get(primitive, primitive) if x.aval.kind == "b" else primitive
    if primitive in (ops.max, ops.min):
        for low, high in ((x, y), (y, x)):
            if low.bounds.within(-math.inf, high.bounds.low):
                return high if primitive is ops.max else low
    right, left = {ops.add: (0, 0), ops.sub: (0, None), ops.mul: (1, 1), ops.div: (1, None)}.get(
        primitive, (None, None)
    )
    if right is not None and y.bounds.constant == right:
        return x
    return y if left is not None and x.bounds.constant == left else None


@rule(*_INSTRUCTIONS)
def _binary(w: Writer, primitive: Any, out: ShapedArray, x: Value, y: Value) -> Value:
    if x.aval.kind == "f":
        if primitive is ops.rem:
            return _function(w, primitive, out, x, y)
        if primitive in (ops.max, ops.min) and x.dtype == dtypes.float64:
            return _by_comparing(w, primitive, x, y)
        return _in_float32(w, primitive, out, [x, y]) if _is_narrow(x) else _instruction(w, primitive, out, x, y)
    known = bounds.of_result(primitive, [x, y], out.dtype)
    if known is not None and known.constant is not None:
        return broadcast(w, w.constant(known.constant, out.dtype), out.shape)
    if (same := _unchanged(primitive, x, y)) is not None:
        return broadcast(w, same, out.shape)
    write: Callable = _divide if primitive in (ops.div, ops.rem) else _shift if primitive in _SHIFTS else _instruction
    result = write(w, primitive, out, x, y)
    return result if known is None else result.replace(bounds=known, forms=forms.of_result(primitive, x, y))


@rule(ops.select_n_p)
def _select(w: Writer, primitive: Any, out: ShapedArray, which: Value, *cases: Value) -> Any:
    if which.aval.kind != "b":
        return NotImplemented
    if (choice := which.bounds.constant) is not None or len(cases) == 1:
        return broadcast(w, cases[-1 if choice else 0], out.shape)
    operands = [broadcast(w, x, out.shape) for x in (which, *cases[::-1])]
    known = bounds.of_result(primitive, [which, *cases], out.dtype)
    return w.op(f"arith.select {names(operands)} : {types(operands[:2])}", out.shape, out.dtype, known)


def _cast(w: Writer, instruction: str, x: Value, dtype: Any) -> Value:
    return w.op(f"{instruction} {x.name} : {x.type} to {x.replace(dtype=dtype).type}", x.shape, dtype)


def _saturated(w: Writer, x: Value, dtype: Any) -> Value:
    """Converts floats to integers: NaN gives 0, and the rest stop at the dtype's limits."""
    lowest, highest = (dtypes.extreme(dtype, largest) for largest in (False, True))
    above = apply(w, ops.ge, x, float(highest + 1))
    skipped = apply(w, ops.or_, above, apply(w, ops.ne, x, x))
    inside = apply(w, ops.select_n_p, skipped, apply(w, ops.max, x, float(lowest)), 0)
    return apply(
        w, ops.select_n_p, above, _cast(w, "arith.fptosi" if lowest else "arith.fptoui", inside, dtype), highest
    )


@rule(ops.convert_element_type_p)
def _convert(w: Writer, _: Any, out: ShapedArray, x: Value, **params: Any) -> Value:
    source, dtype = x.aval.kind, w.fresh(out).dtype
    if x.dtype == dtype:
        return x
    if out.kind == "b":
        return apply(w, ops.ne, x, 0)
    if (_is_narrow(x) or _is_narrow(x.replace(dtype=dtype))) and dtypes.float32 not in (x.dtype, dtype):
        return convert(w, convert(w, x, dtypes.float32), dtype)
    grows = source == "b" or dtype.itemsize > x.dtype.itemsize
    if source == "f":
        return (
            _cast(w, "arith.extf" if grows else "arith.truncf", x, dtype)
            if out.kind == "f"
            else _saturated(w, x, dtype)
        )
    if out.kind == "f":
        return _cast(w, "arith.sitofp" if source == "i" else "arith.uitofp", x, dtype)
    if grows:
        result = _cast(w, "arith.extsi" if source == "i" else "arith.extui", x, dtype)
    else:
        result = w.fresh(out, x.name) if dtype.itemsize == x.dtype.itemsize else _cast(w, "arith.trunci", x, dtype)
    if not bounds.fits(x.bounds, dtype):
        return result
    return result.replace(bounds=x.bounds, forms=None if source == "b" else forms.of(x))


def bitcast(w: Writer, x: Value, dtype: Any) -> Value:
    if dtypes.bits(dtype) != dtypes.bits(x.dtype):
        raise NeedsLoop(f"It reads the bits of {x.dtype} as {dtype}, which has another width.")
    result = w.fresh(x.replace(dtype=dtype), x.name)
    return result if result.type == x.type else w.op(f"tt.bitcast {x.name} : {x.type} -> {result.type}", x.shape, dtype)


@rule(ops.bitcast_convert_type_p)
def _bitcast(w: Writer, _: Any, out: Any, x: Value, *, new_dtype: Any) -> Value:
    return bitcast(w, x, new_dtype)


@rule(ops.neg, ops.abs)
def _change_sign(w: Writer, primitive: Any, out: ShapedArray, x: Value) -> Value:
    if out.kind != "f":
        opposite = apply(w, ops.sub, 0, x)
        return opposite if primitive is ops.neg else apply(w, ops.max, x, opposite)
    bits = bitcast(w, x, dtypes.integer(dtypes.bits(x.dtype), True))
    change, mask = (ops.xor, False) if primitive is ops.neg else (ops.and_, True)
    return bitcast(w, apply(w, change, bits, dtypes.extreme(bits.dtype, mask)), x.dtype)


@rule(ops.not_)
def _not(w: Writer, primitive: Any, out: ShapedArray, x: Value) -> Value:
    result = apply(w, ops.xor, x, -1)
    return result.replace(bounds=bounds.of_result(primitive, [x], x.dtype) or result.bounds)


@rule(ops.population_count, ops.clz)
def _count_bits(w: Writer, primitive: Any, out: ShapedArray, x: Value) -> Value:
    width = dtypes.bits(x.dtype)
    wide = convert(w, convert(w, x, dtypes.integer(width, False)), dtypes.integer(max(width, 32), False))
    symbol = ("clz" if primitive is ops.clz else "popc") + "ll" * (width == 64)
    count = _library_call(w, symbol, out.update(dtype=dtypes.int32), [wide])
    return convert(w, apply(w, ops.sub, count, max(32 - width, 0) * (primitive is ops.clz)), out.dtype)


@rule(ops.sign)
def _sign(w: Writer, _: Any, out: ShapedArray, x: Value) -> Value:
    capped = apply(w, ops.select_n_p, apply(w, ops.gt, x, 0), x, 1)  # Zeros and NaN stay as they are.
    return apply(w, ops.select_n_p, apply(w, ops.lt, x, 0), capped, -1)


@rule(ops.is_finite)
def _is_finite(w: Writer, _: Any, out: Any, x: Value) -> Value:
    return apply(w, ops.lt, apply(w, ops.abs, x), math.inf)


@rule(ops.clamp)
def _clamp(w: Writer, _: Any, out: Any, low: Value, x: Value, high: Value) -> Value:
    return apply(w, ops.min, apply(w, ops.max, low, x), high)


@rule(ops.copy_p, ops.stop_gradient_p, ops.fence_p, ops.pvary_p, ops.optimization_barrier_p, name_p)
def _identity(w: Writer, primitive: Any, out: Any, *operands: Value, **params: Any) -> Any:
    return operands if primitive.multiple_results else operands[0]
