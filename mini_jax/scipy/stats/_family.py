"""What distributions share: location and scale, the support, and invalid parameters.

A distribution's module gives each function in its standard form, of `z = (x - loc) / scale` and the shape parameters,
and only where `z` is in the support.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._staged.fused import fused
from mini_jax.lax._special_series import where
from mini_jax.scipy.special._arguments import real, rounded_once

Function = Callable[..., Array]

_RETURNS = {
    "pdf": "the density",
    "pmf": "the probability mass",
    "cdf": "the probability at or below `{}`",
    "sf": "the probability above `{}`",
    "ppf": "the value that has probability `{}` at or below it",
    "isf": "the value that has probability `{}` above it",
}
# Each function's values below and above the support.
_OUTSIDE = {"cdf": (0, 1), "sf": (1, 0), "logcdf": (-math.inf, 0), "logsf": (0, -math.inf)}


class Family:
    """A distribution, which makes the public functions of its module.

    Args:
        name: The module's name.
        shapes: The names of the shape parameters.
        support: The least and greatest `z`, or a function from the shape parameters to them.
        valid: Whether the shape parameters are valid. By default each must be positive.
        placement: Which of `loc` and `scale` the functions take.
    """

    def __init__(
        self,
        name: str,
        *shapes: str,
        support: Any = (-math.inf, math.inf),
        valid: Function | None = None,
        placement: tuple[str, ...] = ("loc", "scale"),
    ) -> None:
        self.name, self.shapes, self.valid, self.placement = name, shapes, valid, placement
        self.support = support if callable(support) else lambda *shapes: support

    def _public(self, name: str, first: str, body: Callable[[Array, list[Array], Any, Any], Array]) -> Function:
        """Returns the function `name(first, *shapes, loc=0, scale=1)`, given `body(first, shapes, loc, scale)`."""
        count, defaults = 1 + len(self.shapes), tuple({"loc": 0, "scale": 1}[p] for p in self.placement)
        signature = inspect.Signature(
            [
                inspect.Parameter(p, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
                for p, default in zip(
                    (first, *self.shapes, *self.placement), [inspect.Parameter.empty] * count + [*defaults]
                )
            ]
        )

        def compute(*args: Any) -> Array:
            x, *rest = real(f"{self.name}.{name}", *args, *(0, 1)[len(defaults) :])
            *shapes, loc, scale = rest
            valid = (scale > 0) & (loc == loc) & (x == x)
            for condition in [self.valid(*shapes)] if self.valid else [shape > 0 for shape in shapes]:
                valid &= condition
            return where(valid, body(x, shapes, loc, scale), math.nan)

        compute.__name__ = f"{self.name}_{name}"
        run = fused()(rounded_once(compute))

        def function(*args: Any, **kwargs: Any) -> Array:
            if kwargs or not count <= len(args) <= count + len(defaults):
                try:
                    bound = signature.bind(*args, **kwargs)
                except TypeError as error:
                    raise TypeError(f"{self.name}.{name}{signature}: {error}.") from None
                bound.apply_defaults()
                args = bound.args
            return run(*args, *defaults[len(args) - count :])

        what = ("the logarithm of " if name.startswith("log") else "") + _RETURNS[name.removeprefix("log")].format(
            first
        )
        function.__doc__ = f"Returns {what}, as in `scipy.stats.{self.name}`. Invalid parameters give NaN."
        function.__name__ = function.__qualname__ = name
        function.__module__, function.__signature__ = f"{__package__}.{self.name}", signature  # type: ignore[attr-defined]
        return function

    def _outside(self, z: Array, shapes: list[Array]) -> tuple[Array, Array]:
        low, high = self.support(*shapes)
        return (z < low) | (z == -math.inf), (z > high) | (z == math.inf)

    def density(self, log: Function, plain: Function | None = None, kind: str = "pdf") -> tuple[Function, Function]:
        """Returns `logpdf, pdf`. Give `plain` too if the density has a finite slope at a point where it is zero."""

        def log_body(x: Array, shapes: list[Array], loc: Array, scale: Array) -> Array:
            z = (x - loc) / scale
            return where(ops.or_(*self._outside(z, shapes)), -math.inf, log(z, *shapes) - ops.log(scale))

        def plain_body(x: Array, shapes: list[Array], loc: Array, scale: Array) -> Array:
            if plain is None:
                value = log_body(x, shapes, loc, scale)
                return where(value == -math.inf, 0, ops.exp(value))  # An overflowed slope must not meet the zero.
            z = (x - loc) / scale
            return where(ops.or_(*self._outside(z, shapes)), 0, plain(z, *shapes) / scale)

        first = "x" if kind == "pdf" else "k"
        return self._public(f"log{kind}", first, log_body), self._public(kind, first, plain_body)

    def tail(self, name: str, standard: Function, first: str = "x") -> Function:
        """Returns `cdf`, `sf`, `logcdf` or `logsf`."""

        def body(x: Array, shapes: list[Array], loc: Array, scale: Array) -> Array:
            z = (x - loc) / scale
            below, above = self._outside(z, shapes)
            return where(below, _OUTSIDE[name][0], where(above, _OUTSIDE[name][1], standard(z, *shapes)))

        return self._public(name, first, body)

    def quantile(self, name: str, standard: Function, first: str = "q") -> Function:
        """Returns `ppf` or `isf`."""

        def body(q: Array, shapes: list[Array], loc: Array, scale: Array) -> Array:
            return where((q < 0) | (q > 1), math.nan, standard(q, *shapes) * scale + loc)

        return self._public(name, first, body)


def is_probability(p: Array) -> Array:
    return (p >= 0) & (p <= 1)
