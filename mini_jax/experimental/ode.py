"""Ordinary differential equations: the Dormand-Prince 5(4) pair, differentiated by the adjoint method.

The coefficients, the interpolation and the first step follow Hairer, Nørsett and Wanner, Solving Ordinary Differential
Equations I, sections II.4 to II.6.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._base import config
from mini_jax._base.util import merge, omit, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.functions import check_callable
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.staging import lift_tracers, trace_to_jaxpr
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.custom.custom_jvp import self_contained
from mini_jax._staged.custom.custom_vjp import custom_vjp
from mini_jax._staged.jit import jit
from mini_jax._transforms.derivatives import vjp
from mini_jax._transforms.vmap import vmap
from mini_jax.flatten_util import ravel_pytree

__all__ = ["odeint"]

# Each row weighs the earlier slopes for the next stage. The last one gives the step's result.
_STAGES = [
    [1 / 5, 0, 0, 0, 0, 0, 0],
    [3 / 40, 9 / 40, 0, 0, 0, 0, 0],
    [44 / 45, -56 / 15, 32 / 9, 0, 0, 0, 0],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729, 0, 0, 0],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656, 0, 0],
    [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0],
]
_TIMES = [1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1]
_ERROR = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]
_QUARTIC = [
    -12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072, 701980252875 / 199316789632,
    -1453857185 / 822651844, 69997945 / 29380423,
]  # fmt: skip
# Steps in a row that may each be wrong by this part of the solution's size. A jump in the dynamics spoils one or two.
_MOST_SPOILT, _SPOILT = 3, 1e-3


class _Limits(NamedTuple):
    rtol: float
    atol: float
    mxstep: float
    hmax: float


class _Step(NamedTuple):
    """The last accepted step."""

    start: Array
    end: Array
    y: Array  # At the end, like `slope`.
    slope: Array
    curve: Array  # The five coefficients that interpolate within the step.


def _weighted(weights: Any, slopes: Array) -> Array:
    return jnp.dot(jnp.asarray(weights, slopes.dtype), slopes, precision="highest")


def _size(v: Array, y: Array, limits: _Limits) -> Array:
    """Returns the root mean square of `v`, in units of the error that is allowed at `y`."""
    ratios = jnp.where(v == 0, 0, jnp.abs(v) / (limits.atol + limits.rtol * jnp.abs(y)))
    return jnp.sqrt(jnp.sum(ratios**2) / max(1, v.size))


def _first_width(f: Callable, y: Array, slope: Array, t: Array, span: Array, limits: _Limits) -> Array:
    value, rate = (_size(v, y, limits).astype(t.dtype) for v in (y, slope))
    trial = jnp.minimum(jnp.where((value < 1e-5) | (rate < 1e-5), 1e-6, 0.01 * value / rate), span)
    bend = _size(f(y + trial.astype(y.dtype) * slope, t + trial) - slope, y, limits).astype(t.dtype) / trial
    width = jnp.minimum(100 * trial, (0.01 / jnp.maximum(rate, bend)) ** 0.2)
    return jnp.where(width > 0, width, 1e-6)


def _attempt(f: Callable, last: _Step, end: Array) -> tuple[_Step, Array]:
    """Returns the step from `last.end` to `end`, and an estimate of its error."""
    width = end - last.end
    h, stages, times = width.astype(last.y.dtype), np.array(_STAGES, last.y.dtype), np.array(_TIMES, end.dtype)

    def stage(carry: tuple, row: tuple) -> tuple[tuple, None]:
        (_, slopes), (i, weights, part) = carry, row
        y = last.y + h * _weighted(weights, slopes)
        return (y, slopes.at[i].set(f(y, jnp.minimum(last.end + part * width, end)))), None

    slopes = jnp.zeros((7, last.y.size), last.y.dtype).at[0].set(last.slope)
    (y, slopes), _ = lax.scan(stage, (last.y, slopes), (np.arange(1, 7), stages, times))
    rise = y - last.y
    lead = h * last.slope - rise
    curve = jnp.stack([last.y, rise, lead, rise - h * slopes[6] - lead, h * _weighted(_QUARTIC, slopes)])
    return _Step(last.end, end, y, slopes[6], curve), h * _weighted(_ERROR, slopes)


def _interpolate(step: _Step, t: Array) -> Array:
    part = ((t - step.start) / (step.end - step.start)).astype(step.y.dtype)
    a, b, c, d, e = step.curve
    inside = a + part * (b + (1 - part) * (c + part * (d + (1 - part) * e)))
    return jnp.where(t == step.end, step.y, jnp.where((step.start <= t) & (t < step.end), inside, jnp.nan))


def _forwards(f: Callable, y0: Array, times: Array, limits: _Limits) -> Array:
    """Returns the solution at increasing times."""
    info = jnp.finfo(times.dtype)

    def advance(state: tuple) -> tuple:
        count, last, width, peak, spoilt = state
        least = jnp.maximum(2 * float(info.eps) * jnp.abs(last.end), float(info.tiny))
        end = jnp.minimum(last.end + jnp.maximum(jnp.minimum(width, limits.hmax), least), times[-1])
        step, deviation = _attempt(f, last, end)
        error = _size(deviation, jnp.maximum(jnp.abs(step.y), jnp.abs(last.y)), limits).astype(end.dtype)
        # The least step that the clock can show is taken in any case, which gets past a jump in the dynamics.
        is_least, is_finite = width <= least, jnp.isfinite(error)
        accepted = (error <= 1) | (is_least & is_finite)
        factor = jnp.where(is_finite, jnp.clip(0.9 * error**-0.2, 0.2, 10), 0.2)
        peak = jnp.maximum(peak, jnp.max(jnp.abs(last.y), initial=0))
        spoilt = jnp.where(is_least & (error > 1) & jnp.any(jnp.abs(deviation) > _SPOILT * peak), spoilt + 1, 0)
        # Across a jump the rise fits the slope at one end. Across a pole it fits neither.
        fitting = 4 * (end - last.end).astype(peak.dtype) * jnp.maximum(jnp.abs(last.slope), jnp.abs(step.slope))
        is_pole = (spoilt > 0) & jnp.any(jnp.abs(step.y - last.y) > fitting + _SPOILT * peak)
        lost = (is_least & ~is_finite) | is_pole | (spoilt > _MOST_SPOILT)
        width = jnp.where(lost, jnp.nan, (end - last.end) * factor)
        return count + 1, tree.map(functools.partial(jnp.where, accepted & ~lost), step, last), width, peak, spoilt

    def reach(carry: tuple, t: Array) -> tuple[tuple, Array]:
        def unfinished(state: tuple) -> Array:
            count, last, width, *_ = state
            return (last.end < jnp.minimum(t, times[-1])) & (count < limits.mxstep) & ~jnp.isnan(width)

        carry = lax.while_loop(unfinished, advance, (0, *carry))[1:]
        return carry, _interpolate(carry[0], t)

    t0 = times[0]
    first = _Step(t0, t0, y0, f(y0, t0), jnp.zeros((5, y0.size), y0.dtype))
    width = _first_width(f, y0, first.slope, t0, times[-1] - t0, limits)
    return lax.scan(reach, (first, width, jnp.max(jnp.abs(y0), initial=0), 0), times)[1]


@self_contained
@functools.partial(custom_vjp, nondiff_argnums=(0, 1))
def _solve(dynamics: ClosedJaxpr, limits: _Limits, y0: Array, times: Array, parameters: Sequence[Array]) -> Array:
    """Integrates `dynamics(*parameters, y, t)` for a flat `y`, forwards or backwards in time."""
    sign = jnp.where(times[-1] < times[0], -1, 1).astype(times.dtype)
    # Far from 0 the clock is too coarse for short steps, so it then counts from the start.
    origin = jnp.where(jnp.abs(times[0]) > 16 * jnp.abs(times[-1] - times[0]), times[0], 0)

    def slope(y: Array, s: Array) -> Array:
        return sign.astype(y.dtype) * dynamics(*parameters, y, origin + sign * s)[0]

    return _forwards(slope, y0, sign * (times - origin), limits)


def _solve_and_save(dynamics: ClosedJaxpr, limits: _Limits, y0: Array, times: Array, parameters: Any) -> tuple:
    states = _solve(dynamics, limits, y0, times, parameters)
    return states, (states, times, parameters)


def _adjoint(dynamics: ClosedJaxpr, limits: _Limits, saved: tuple, cotangents: Array) -> tuple:
    """Integrates the state, its cotangent and those of the parameters backwards, from each time to the one before."""
    states, times, parameters = saved
    smooth = [x.aval.kind in dtypes.INEXACT for x in parameters]

    def backwards(state: tuple, t: Array) -> tuple:
        def f(y: Array, chosen: list[Array]) -> Array:
            return dynamics(*merge(smooth, omit(smooth, parameters), chosen), y, t)[0]

        slope, pull_back = vjp(f, state[0], pick(smooth, parameters))
        return slope, *pull_back(-state[1])

    def retreat(carry: tuple, given: tuple) -> tuple[tuple, None]:
        y, cotangent, later, earlier = given
        path = _integrate(backwards, limits, (y, carry[0] + cotangent, carry[1]), jnp.stack([later, earlier]))
        return tree.map(lambda x: x[1], path[1:]), None

    zeros = jnp.zeros_like(states[0]), [jnp.zeros(x.shape, x.dtype) for x in pick(smooth, parameters)]
    (at_start, cts), _ = lax.scan(retreat, zeros, (states[1:], cotangents[1:], times[1:], times[:-1]), reverse=True)
    # A later time moves its own result along the slope. A later start moves all the others back.
    slopes = vmap(lambda y, t: dynamics(*parameters, y, t)[0])(states, times)
    by_time = jnp.sum(slopes * cotangents.at[0].set(-at_start), 1).real.astype(times.dtype)
    return at_start + cotangents[0], by_time, merge(smooth, [None] * len(smooth), cts)


_solve.defvjp(_solve_and_save, _adjoint)


def _flatten(state: Any) -> tuple[Array, Callable]:
    with config.numpy_dtype_promotion("standard"):
        return ravel_pytree(state)


def _integrate(func: Callable, limits: _Limits, y0: Any, times: Array) -> Any:
    """Integrates `func(y, t)` for a pytree `y`. The traced values that it closes over become parameters."""
    flat, unflatten = _flatten(y0)
    flat = ops.convert(flat, flat.dtype)

    def dynamics(y: Array, t: Array) -> list[Array]:
        slope = _flatten(func(unflatten(y), t))[0]
        if slope.shape != y.shape or (slope.aval.kind == "c" != y.aval.kind):
            raise TypeError(
                f"odeint: the state has {y.size} {y.dtype} values, but func returns {slope.size} {slope.dtype}."
            )
        return [ops.convert(slope, y.dtype)]

    program, parameters = lift_tracers(trace_to_jaxpr(dynamics, [flat.aval, times.aval.update(shape=())], "odeint"))
    # Inside `shard_map` each device solves its own problem, so the adjoint must not sum over devices as it goes.
    axes = [axis for aval in program.in_avals + program.out_avals for axis in aval.vma]
    operands = tree.map(lambda x: ops.pvary(x, axes), (flat, times, parameters))
    return vmap(unflatten)(_solve(program, limits, *operands))


@functools.partial(jit, static_argnums=(0, 1))
def _odeint(func: Callable, limits: _Limits, y0: Any, t: Array, args: tuple) -> Any:
    y0, times = tree.map(lambda x: ops.convert(x, dtypes.to_inexact(x.dtype)), (y0, t))
    return _integrate(lambda y, t: func(y, t, *args), limits, y0, times)


def odeint(
    func: Callable,
    y0: Any,
    t: ArrayLike,
    *args: Any,
    rtol: float = 1.4e-8,
    atol: float = 1.4e-8,
    mxstep: float = math.inf,
    hmax: float = math.inf,
) -> Any:
    """Solves `dy/dt = func(y, t, *args)` from `y0` at `t[0]`. Returns `y` at each of the times `t`, along a new axis.

    `y0` and `args` are pytrees of arrays, and `t` increases or decreases. Steps adapt to the tolerances, and are at
    most `hmax` long. A time gives NaN if it is out of order, or is not reached in `mxstep` steps or in steps that the
    dtype of `t` can resolve. The method suits problems that are not stiff. It is
    differentiable in reverse mode, to any order.
    """
    check_callable(func, "odeint")
    times = as_array(t, "odeint", 2)
    if times.ndim != 1 or times.size == 0 or times.aval.kind not in dtypes.REAL:
        raise TypeError(f"odeint: t is a vector of real times that starts with that of y0, not {times.aval}.")
    limits = _Limits(*map(float, (rtol, atol, mxstep, hmax)))
    if not (min(limits) >= 0 and limits.rtol + limits.atol > 0 and limits.hmax > 0):
        raise ValueError(f"odeint: no limit may be negative, and hmax and one tolerance must be positive: {limits}.")
    return _odeint(func, limits, y0, times, args)
