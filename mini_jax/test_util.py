"""Checking derivatives against finite differences."""

import functools as _functools
from collections.abc import Callable as _Callable
from collections.abc import Sequence as _Sequence
from typing import Any as _Any

import numpy as _np

from mini_jax._core import dtypes as _dtypes
from mini_jax._core import tree as _tree
from mini_jax._transforms import derivatives as _derivatives

_STEP = 1e-4
# For derivatives found by differences, by the number of bits in a float.
_TOLERANCES = {16: 1e-1, 32: 2e-3, 64: 1e-5}


def _is_inexact(x: _Any) -> bool:
    return _dtypes.kind(_dtypes.type_of(x)[0]) in _dtypes.INEXACT


def _random_like(rng: _np.random.RandomState, value: _Any) -> _Any:
    def draw(x: _Any) -> _np.ndarray:
        if not _is_inexact(x):
            return _np.zeros(_np.shape(x), _dtypes.float0)
        dtype, sample = _dtypes.type_of(x)[0], rng.randn(*_np.shape(x))
        return _np.asarray(sample + 1j * rng.randn(*_np.shape(x)) if _dtypes.kind(dtype) == "c" else sample).astype(
            dtype
        )

    return _tree.map(draw, value)


def _wide(x: _Any) -> _np.ndarray:
    return _np.asarray(x).astype(_np.complex128 if _dtypes.kind(_dtypes.type_of(x)[0]) == "c" else _np.float64)


def _difference(f: _Callable, args: _Any, direction: _Any, eps: float) -> _Any:
    def at(step: float) -> _Any:
        def shift(x: _Any, v: _Any) -> _Any:
            return (_wide(x) + step * _wide(v)).astype(v.dtype) if _is_inexact(x) else x

        return f(*_tree.map(shift, args, direction))

    def slope(ahead: _Any, behind: _Any) -> _Any:
        return (
            (_wide(ahead) - _wide(behind)) / (2 * eps)
            if _is_inexact(ahead)
            else _np.zeros(_np.shape(ahead), _dtypes.float0)
        )

    return _tree.map(slope, at(eps), at(-eps))


def _compare(got: _Any, want: _Any, dtype: _Any, atol: _Any, rtol: _Any, message: str) -> None:
    default = _TOLERANCES.get(_dtypes.bits(_dtypes.to_real(dtype)), 0.1)

    def tolerance(given: _Any) -> float:
        chosen = {_dtypes.as_dtype(k): v for k, v in given.items()}.get(dtype) if isinstance(given, dict) else given
        # Errors add up over the elements that a directional derivative mixes.
        return (default if chosen is None else chosen) * max(_np.size(got), 1)

    _np.testing.assert_allclose(_wide(got), _wide(want), tolerance(rtol), tolerance(atol), err_msg=message.strip())


def _compare_trees(got: _Any, want: _Any, atol: _Any, rtol: _Any, message: str) -> None:
    def compare(x: _Any, y: _Any) -> None:
        if _np.shape(x) != _np.shape(y):
            raise AssertionError(f"{message.strip()}: the shapes {_np.shape(x)} and {_np.shape(y)} differ.")
        if _dtypes.kind(dtype := _dtypes.type_of(x)[0]) in _dtypes.ANY:
            _compare(x, y, dtype, atol, rtol, message)

    _tree.map(compare, got, want)


def check_jvp(
    f: _Callable,
    f_jvp: _Callable,
    args: _Any,
    atol: _Any = None,
    rtol: _Any = None,
    eps: float = _STEP,
    err_msg: str = "",
) -> None:
    """Raises AssertionError unless `f_jvp(args, tangents)` agrees with `f` and its finite differences."""
    direction = _random_like(_np.random.RandomState(0), args)
    value, tangent = f_jvp(args, direction)
    _compare_trees(value, f(*args), atol, rtol, f"{err_msg} primal")
    _compare_trees(tangent, _difference(f, args, direction, eps), atol, rtol, f"{err_msg} tangent")


def check_vjp(
    f: _Callable,
    f_vjp: _Callable,
    args: _Any,
    atol: _Any = None,
    rtol: _Any = None,
    eps: float = _STEP,
    err_msg: str = "",
) -> None:
    """Raises AssertionError unless `f_vjp(*args)` gives `f`'s value and the transpose of its finite differences."""
    rng = _np.random.RandomState(0)
    value, pull_back = f_vjp(*args)
    _compare_trees(value, f(*args), atol, rtol, f"{err_msg} primal")
    direction, cotangent = _random_like(rng, args), _random_like(rng, value)

    def pairing(xs: _Any, ys: _Any) -> float:
        return sum(
            _np.sum(_wide(x) * _wide(y)).real for x, y in zip(_tree.leaves(xs), _tree.leaves(ys)) if _is_inexact(x)
        )

    types = [_dtypes.type_of(x)[0] for x in _tree.leaves((args, value)) if _is_inexact(x)]
    coarsest = min(types, key=lambda dtype: _dtypes.bits(_dtypes.to_real(dtype)), default=_dtypes.float32)
    pulled, pushed = pairing(direction, pull_back(cotangent)), pairing(cotangent, _difference(f, args, direction, eps))
    _compare(_np.float64(pulled), _np.float64(pushed), coarsest, atol, rtol, f"{err_msg} cotangent projection")


def check_grads(
    f: _Callable,
    args: _Sequence[_Any],
    order: int,
    modes: _Sequence[str] = ("fwd", "rev"),
    atol: _Any = None,
    rtol: _Any = None,
    eps: float | None = None,
) -> None:
    """Raises AssertionError unless `f`'s derivatives up to `order` match finite differences in a random direction.

    Every sequence of the `modes`, "fwd" and "rev", is tried. A tolerance may be a dict by dtype.
    """
    modes = (modes,) if isinstance(modes, str) else modes
    if not modes or not set(modes) <= {"fwd", "rev"}:
        raise ValueError(f"check_grads: modes holds 'fwd', 'rev' or both, not {modes!r}.")
    options = {"atol": atol, "rtol": rtol, "eps": eps or _STEP}

    def check(fun: _Callable, point: tuple, remaining: int, label: str) -> None:
        if remaining and "fwd" in modes:
            push = _functools.partial(_derivatives.jvp, fun)
            check_jvp(fun, push, point, err_msg=f"JVP of {label}", **options)
            check(push, (point, _random_like(_np.random.RandomState(1), point)), remaining - 1, f"JVP of {label}")
        if remaining and "rev" in modes:
            check_vjp(fun, _functools.partial(_derivatives.vjp, fun), point, err_msg=f"VJP of {label}", **options)

            def pull(*xs: _Any) -> _Any:
                value, pull_back = _derivatives.vjp(fun, *xs)
                return pull_back(
                    _tree.map(lambda y: y if _is_inexact(y) else _np.zeros(y.shape, _dtypes.float0), value)
                )

            check(pull, point, remaining - 1, f"VJP of {label}")

    check(f, tuple(args), order, "f")
