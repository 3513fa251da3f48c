"""Elementwise functions that can also reduce, accumulate and update by index."""

import functools
import math
from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._base.source import function_name
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapeDtypeStruct, canonicalize_axes, canonicalize_axis, without
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array, as_arrays, refuse_out, widened
from mini_jax._staged.fused import fused
from mini_jax._staged.jit.inspection import eval_shape
from mini_jax.numpy._vectorize import vectorize

__all__ = ["frompyfunc", "ufunc"]


class ufunc:
    """A function of scalars that broadcasts over arrays, with NumPy's ufunc methods. `frompyfunc` makes one.

    The methods loop over the elements, unless a faster implementation is given under the method's name.
    """

    __module__ = "mini_jax.numpy"

    def __init__(
        self,
        func: Callable[..., Any],
        /,
        nin: int,
        nout: int,
        *,
        name: str | None = None,
        nargs: int | None = None,
        identity: Any = None,
        call: Callable | None = None,
        reduce: Callable | None = None,
        accumulate: Callable | None = None,
        at: Callable | None = None,
        reduceat: Callable | None = None,
    ) -> None:
        self.__name__, self.__doc__ = name or function_name(func), func.__doc__
        self.nin, self.nout, self.nargs, self.identity = nin, nout, nargs or nin, identity
        self._func, self._call = func, call or vectorize(func)
        self._reduce, self._accumulate, self._at, self._reduceat = reduce, accumulate, at, reduceat

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and not name.startswith("__"):
            raise AttributeError(f"A ufunc's {name} cannot change; make another with frompyfunc.")
        vars(self)[name] = value

    def _key(self) -> tuple:
        return self._func, self.__name__, self.nin, self.nout, self.nargs, self.identity

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ufunc) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key()[:-1])

    def __repr__(self) -> str:
        return f"<jnp.ufunc '{self.__name__}'>"

    def __reduce__(self) -> Any:
        if getattr(jnp, self.__name__, None) is self:
            return self.__name__
        return functools.partial(frompyfunc, identity=self.identity), (self._func, self.nin, self.nout)

    def __call__(self, *args: ArrayLike, out: None = None, where: None = None) -> Any:
        if out is not None or where is not None:
            raise NotImplementedError(
                f"{self.__name__}: arrays are immutable, so there is no out= or where=. Use jnp.where."
            )
        return self._call(*args)

    def _operand(self, method: str, a: ArrayLike, out: None = None) -> tuple[str, Array]:
        caller = f"{self.__name__}.{method}"
        if (self.nin, self.nout) != (2, 1):
            raise ValueError(f"{caller} needs a function of two inputs and one output, not {self.nin} and {self.nout}.")
        refuse_out(caller, out)
        return caller, as_array(a, caller)

    def _working(self, caller: str, x: Array, dtype: DTypeLike | None) -> Array:
        """Returns `x` in the dtype asked for, or else in the one that the function returns."""
        if dtype is None:
            item = ShapeDtypeStruct((), x.dtype)
            return ops.convert(x, eval_shape(self._call, item, item).dtype)
        return ops.convert_with_warning(x, dtypes.requested(dtype, caller))

    def _combine(self, x: Array, *others: Array) -> Array:
        return ops.convert(as_array(self._call(x, *others), self.__name__), x.dtype)

    def _fold(self, start: Array | None, rows: Array, mask: Array | None) -> Array:
        """Combines `start` and then the rows that `mask` admits, from first to last."""
        if start is None:
            start, rows = rows[0], rows[1:]

        def step(total: Array, item: tuple) -> tuple[Array, None]:
            row, admitted = item
            combined = self._combine(total, row)
            return combined if admitted is None else ops.select(admitted, combined, total), None

        return lax.scan(step, start, (rows, mask))[0]

    def _running(self, rows: Array) -> Array:
        rest = lax.scan(lambda total, row: (self._combine(total, row),) * 2, rows[0], rows[1:])[1]
        return ops.concatenate([rows[:1], rest], 0)

    def reduce(
        self,
        a: ArrayLike,
        axis: Any = 0,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
        initial: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> Array:
        """Combines the elements along `axis`, from first to last, starting from `initial` or the identity."""
        caller, x = self._operand("reduce", a, out)
        if where is not None:
            if self.identity is None and initial is None:
                raise ValueError(f"{caller}: where= may leave no elements, so give the result for that as initial=.")
            if (where := as_array(where, caller)).aval.kind != "b":
                raise ValueError(f"{caller}: where= takes booleans, not {where.dtype}.")
        if not x.ndim and axis in (0, -1):
            axis = None
        if self._reduce is not None:
            return self._reduce(x, axis=axis, dtype=dtype, keepdims=keepdims, initial=initial, where=where)
        axes, x = sorted(canonicalize_axes(axis, x.ndim, caller)), self._working(caller, x, dtype)
        shape, count = without(x.shape, axes), math.prod(x.shape[axis] for axis in axes)

        def as_rows(y: Array) -> Array:
            order = [*axes, *without(range(x.ndim), axes)]
            return ops.reshape(ops.transpose(ops.broadcast_to(y, x.shape), order), (count, *shape))

        if (start := self.identity if initial is None else initial) is not None:
            start = ops.broadcast_to(lax.convert_element_type(start, x.dtype), shape)
        elif count == 0:
            raise ValueError(f"{caller}: {x.aval} has no elements along {tuple(axes)}, so give the result as initial=.")
        result = self._fold(start, as_rows(x), None if where is None else as_rows(where))  # type: ignore[arg-type]
        return ops.expand_dims(result, axes) if keepdims else result

    def accumulate(self, a: ArrayLike, axis: int = 0, dtype: DTypeLike | None = None, out: None = None) -> Array:
        """Returns each partial result of `reduce` along `axis`."""
        caller, x = self._operand("accumulate", a, out)
        axis = _one_axis(caller, x, axis)
        if self._accumulate is not None:
            return self._accumulate(x, axis=axis, dtype=dtype)
        x = self._working(caller, x, dtype)
        return x if x.shape[axis] == 0 else ops.moveaxis(self._running(ops.moveaxis(x, axis, 0)), 0, axis)

    def reduceat(
        self, a: ArrayLike, indices: Any, axis: int = 0, dtype: DTypeLike | None = None, out: None = None
    ) -> Array:
        """Reduces from each index up to the next, or to the end. Where that is empty, the element there is taken."""
        caller, x = self._operand("reduceat", a, out)
        axis, starts = _one_axis(caller, x, axis), jnp.asarray(indices)
        if self._reduceat is not None:
            return self._reduceat(x, starts, axis=axis, dtype=dtype)
        if starts.ndim != 1 or (starts.size and starts.aval.kind not in dtypes.INTEGER):
            raise ValueError(f"{caller}: the indices must be a vector of integers, not {starts.aval}.")
        rows, starts = ops.moveaxis(self._working(caller, x, dtype), axis, 0), ops.convert(starts, dtypes.default("i"))
        lengths = ops.sub(ops.pad(starts, len(rows), [(-1, 1, 0)]), starts) if starts.size else starts

        def following(offset: Array) -> tuple[Array, Array]:
            is_inside = ops.expand_dims(offset < lengths, range(1, rows.ndim))
            return is_inside, jnp.take(rows, starts + offset, axis=0, mode="clip")

        def extend(offset: Array, totals: Array) -> Array:
            is_inside, terms = following(offset)
            return ops.select(is_inside, self._combine(totals, terms), totals)

        def add_keeping_digits(offset: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            """Kahan's sum, which carries what each step has rounded off into the next."""
            (totals, lost), terms = state, widened(ops.select(*following(offset), -0.0)) - state[1]
            longer = totals + terms
            return longer, ops.select(jnp.isfinite(longer), longer - totals - terms, lost)

        longest, first = jnp.minimum(jnp.max(lengths, initial=0), len(rows)), jnp.take(rows, starts, axis=0)
        if self is jnp.add and rows.aval.kind in dtypes.INEXACT:
            totals, _ = lax.fori_loop(1, longest, add_keeping_digits, (widened(first), jnp.zeros_like(widened(first))))
            return ops.moveaxis(ops.convert(totals, rows.dtype), 0, axis)
        return ops.moveaxis(lax.fori_loop(1, longest, extend, first), 0, axis)

    def at(self, a: ArrayLike, indices: Any, b: ArrayLike | None = None, /, *, inplace: bool = True) -> Array:
        """Returns `a` with the function applied at `indices`, once for each time that an index appears.

        `inplace=False` is required, as a reminder that `a` itself does not change.
        """
        caller = f"{self.__name__}.at"
        if inplace:
            raise NotImplementedError(f"{caller}: arrays are immutable. Pass inplace=False and use the result.")
        x, *others = as_arrays(caller, a, *([] if b is None else [b]))
        if (self.nin, self.nout) != (1 + len(others), 1):
            raise ValueError(f"{caller}: b goes with a function of two inputs, and there must be one output.")
        if self._at is not None:
            return self._at(x, indices, *others)
        if not x.size:
            return x
        positions = ops.reshape(ops.iota(dtypes.default("i"), [x.size]), x.shape)
        targets = positions.at[indices].get(mode="fill", fill_value=x.size)

        def update(flat: Array, item: list[Array]) -> tuple[Array, None]:
            return flat.at[item[0]].set(self._combine(flat.at[item[0]].get(mode="clip"), *item[1:]), mode="drop"), None

        items = [ops.broadcast_to(y, targets.shape).ravel() for y in (targets, *others)]
        return ops.reshape(lax.scan(update, ops.convert(x, x.dtype).ravel(), items)[0], x.shape)

    def outer(self, A: ArrayLike, B: ArrayLike, /) -> Array:
        """Applies the function to every pair of an element of `A` and one of `B`."""
        caller, x = self._operand("outer", A)
        y = as_array(B, caller, 1)
        return self._call(ops.reshape(x, x.shape + (1,) * y.ndim), ops.reshape(y, (1,) * x.ndim + y.shape))


def _one_axis(caller: str, x: Array, axis: Any) -> int:
    if axis is None and x.ndim == 1:
        return 0
    if axis is None or isinstance(axis, tuple):
        raise ValueError(f"{caller} works along one axis, not {axis}.")
    return canonicalize_axis(axis, x.ndim, caller)


class _Associative(ufunc):
    """A library function whose operands may be grouped and ordered at will, so that it needs no loop."""

    @fused("self")
    def _fold(self, start: Array, rows: Array, mask: Array | None) -> Array:
        if mask is not None:
            rows = ops.select(mask, rows, lax.convert_element_type(self.identity, rows.dtype))
        while len(rows):
            half, odd = divmod(len(rows), 2)
            start = self._combine(start, rows[-1]) if odd else start
            rows = self._combine(rows[:half], rows[half : 2 * half])
        return start

    @fused("self")
    def _running(self, rows: Array) -> Array:
        return lax.associative_scan(self._combine, rows)


def frompyfunc(func: Callable[..., Any], /, nin: int, nout: int, *, identity: Any = None) -> ufunc:
    """Returns a ufunc from a traceable function of `nin` scalars that returns `nout`. Its results keep their dtype."""
    return ufunc(func, nin, nout, identity=identity)


def as_ufunc(
    *, identity: Any = None, associative: bool = False, reduce: str = "", accumulate: str = "", at: str = ""
) -> Callable[[Callable], Any]:
    """Decorates a library function that broadcasts by itself.

    `reduce` and `accumulate` name the functions, and `at` the method of `x.at[i]`, that do those jobs directly.
    """

    def reduce_directly(x: Array, dtype: DTypeLike | None, **options: Any) -> Array:
        if identity is not None:
            return getattr(jnp, reduce)(x, dtype=dtype, **options)
        return getattr(jnp, reduce)(x if dtype is None else x.astype(dtype), **options)  # max and min take no dtype.

    def accumulate_directly(x: Array, **options: Any) -> Array:
        return getattr(jnp, accumulate)(x, **options)

    def update_directly(x: Array, indices: Any, y: Array) -> Array:
        if x.aval.kind == "b":  # XLA does no arithmetic on booleans.
            return update_directly(x.astype(int), indices, y.astype(bool).astype(int)).astype(bool)
        return getattr(x.at[indices], at)(y)

    def decorate(function: Callable) -> ufunc:
        return (_Associative if associative else ufunc)(
            function,
            function.__code__.co_argcount,
            1,
            identity=identity,
            call=function,
            reduce=reduce_directly if reduce else None,
            accumulate=accumulate_directly if accumulate else None,
            at=update_directly if at else None,
        )

    return decorate
