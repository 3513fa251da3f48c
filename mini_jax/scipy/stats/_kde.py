"""Kernel density estimation."""

import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

from mini_jax import _ops as ops
from mini_jax import lax, random, tree_util
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.lax._special_logs import LOG_TAU
from mini_jax.random._sampler import widened
from mini_jax.scipy import special

_FIELDS = ("neff", "dataset", "weights", "covariance", "inv_cov")


@fused()
def _log_mixture(centres: Array, weights: Array, covariance: Array, points: Array) -> Array:
    """The log density, at each column of `points`, of normal distributions about the columns of `centres`."""
    centres, weights, covariance, points = promote_dtypes(
        "gaussian_kde", centres, weights, covariance, points, at_least=INEXACT
    )
    if points.aval.kind == "c":
        raise NotImplementedError("gaussian_kde takes real coordinates, not complex ones.")
    root, origin = lax.linalg.cholesky(covariance), ops.stop_gradient(centres.mean(1, keepdims=True))
    centres, points = (
        lax.linalg.triangular_solve(root, x - origin, left_side=True, lower=True) for x in (centres, points)
    )
    exponents = ((points[:, :, None] - centres[:, None, :]) ** 2).sum(0) / -2
    log_norm = ops.log(jnp.diagonal(root)).sum() + root.shape[0] * LOG_TAU / 2
    return special.logsumexp(exponents, 1, weights[None]) - log_norm


@tree_util.register_pytree_node_class
class gaussian_kde:
    """An estimate of a density: a normal distribution about each sample. It is a pytree, and does not change.

    Args:
        dataset: The samples, of shape (dimensions, samples), or a vector in one dimension.
        bw_method: The kernel's width over the data's: "scott" (the default), "silverman", a number, or a function of
            this object.
        weights: One for each sample. They need not sum to one.
    """

    __slots__ = _FIELDS

    def __init__(self, dataset: ArrayLike, bw_method: Any = None, weights: ArrayLike | None = None) -> None:
        data = jnp.atleast_2d(as_array(dataset, "gaussian_kde"))
        if data.aval.kind == "c":
            raise NotImplementedError("gaussian_kde takes real coordinates, not complex ones.")
        if data.ndim != 2 or data.size < 2:
            raise ValueError(
                f"gaussian_kde needs several samples, as (dimensions, samples), not the shape {data.shape}."
            )
        given = jnp.ones_like(data[0]) if weights is None else weights
        data, shares = promote_dtypes("gaussian_kde", data, given, at_least=INEXACT)
        self.dataset, shares = widened(data), widened(shares)  # 16 bits could not count the samples.
        if shares.shape != (self.n,):
            raise ValueError(f"gaussian_kde: {self.n} samples need a vector of as many weights, not {shares.shape}.")
        self.weights = shares / shares.sum()
        self.neff = 1 / (self.weights**2).sum()
        spread = jnp.atleast_2d(jnp.cov(self.dataset, aweights=self.weights))
        self.covariance = spread * self._bandwidth(bw_method) ** 2
        self.inv_cov = jnp.linalg.inv(self.covariance)

    def _bandwidth(self, method: Any) -> Any:
        if method is None or (isinstance(method, str) and method in ("scott", "silverman")):
            return (self.neff * ((self.d + 2) / 4 if method == "silverman" else 1)) ** (-1 / (self.d + 4))
        if callable(method):
            return method(self)
        if isinstance(method, numbers.Real) or getattr(method, "shape", None) == ():
            return method
        raise ValueError(
            f"gaussian_kde: bw_method must be 'scott', 'silverman', a number or a function, not {method!r}."
        )

    def tree_flatten(self) -> tuple[list[Array], None]:
        return [getattr(self, field) for field in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, aux_data: None, children: Sequence[Any]) -> "gaussian_kde":
        kde = object.__new__(cls)
        for field, child in zip(_FIELDS, children):
            setattr(kde, field, child)
        return kde

    @property
    def d(self) -> int:
        """The number of dimensions."""
        return self.dataset.shape[0]

    @property
    def n(self) -> int:
        """The number of samples."""
        return self.dataset.shape[1]

    def logpdf(self, x: ArrayLike) -> Array:
        """Returns the logarithm of the density at each column of `x`, or at one point given as a vector."""
        points = jnp.atleast_2d(as_array(x, "gaussian_kde"))
        if points.shape == (1, self.d):
            points = points.T
        if points.shape[:-1] != (self.d,):
            raise ValueError(f"gaussian_kde: the points must have the shape ({self.d}, points), not {points.shape}.")
        return _log_mixture(self.dataset, self.weights, self.covariance, points)

    def pdf(self, x: ArrayLike) -> Array:
        """Returns the density; see `logpdf`."""
        return ops.exp(self.logpdf(x))

    def evaluate(self, points: ArrayLike) -> Array:
        """The same as `pdf`."""
        return self.pdf(points)

    __call__ = evaluate

    def integrate_gaussian(self, mean: ArrayLike, cov: ArrayLike) -> Array:
        """Returns the integral of the density times a normal one."""
        mean, cov = jnp.atleast_1d(jnp.squeeze(mean)), jnp.atleast_2d(cov)
        if mean.shape != (self.d,) or cov.shape != (self.d, self.d):
            raise ValueError(
                f"gaussian_kde has {self.d} dimensions, but mean and cov are {mean.shape} and {cov.shape}."
            )
        return ops.exp(_log_mixture(self.dataset, self.weights, self.covariance + cov, mean[:, None])[0])

    def integrate_kde(self, other: "gaussian_kde") -> Array:
        """Returns the integral of the product of two estimates."""
        if other.d != self.d:
            raise ValueError(f"gaussian_kde: the estimates have {self.d} and {other.d} dimensions.")
        logs = _log_mixture(self.dataset, self.weights, self.covariance + other.covariance, other.dataset)
        return (ops.exp(logs) * other.weights).sum()

    def integrate_box_1d(self, low: ArrayLike, high: ArrayLike) -> Array:
        """Returns the probability between `low` and `high`, in one dimension."""
        if self.d != 1 or jnp.ndim(low) or jnp.ndim(high):
            raise ValueError("integrate_box_1d needs an estimate in one dimension, and two scalar limits.")
        start, stop = ((limit - self.dataset[0]) / ops.sqrt(self.covariance[0, 0]) for limit in (low, high))
        side = ops.select(start > 0, -1, ops.full_like(start, 1))  # Subtracts in the tail that is small.
        return (self.weights * side * (special.ndtr(side * stop) - special.ndtr(side * start))).sum()

    def resample(self, key: ArrayLike, shape: Sequence[int] = ()) -> Array:
        """Returns samples from the estimate, of shape `(dimensions, *shape)`."""
        choice_key, noise_key = random.split(key)
        chosen = random.choice(choice_key, self.n, shape, p=self.weights)
        origin = jnp.zeros(self.d, self.dataset.dtype)
        noise = random.multivariate_normal(noise_key, origin, self.covariance, shape, origin.dtype)
        return self.dataset[:, chosen] + jnp.moveaxis(noise, -1, 0)

    def integrate_box(self, low_bounds: ArrayLike, high_bounds: ArrayLike, maxpts: int | None = None) -> NoReturn:
        """Not supported, as in JAX."""
        raise NotImplementedError("gaussian_kde integrates over a box only in one dimension, with integrate_box_1d.")

    def set_bandwidth(self, bw_method: Any = None) -> NoReturn:
        """Not supported, as in JAX."""
        raise NotImplementedError("A gaussian_kde does not change; make a new one with this bw_method.")
