"""What the primitives on stacks of matrices have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import config
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op, Target
from mini_jax._core.propagation import Correspondence, Types
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import zero_for
from mini_jax._ops.families import Dims, all_to_front
from mini_jax._passes.padding import interpreter as padding
from mini_jax._staged.callbacks import pure_callback
from mini_jax._transforms.jvp import jvp
from mini_jax.lax.linalg._kernels import Result
from mini_jax.lax.linalg._matrices import check_matrix


class MatrixOp(Op):
    """An operation on each element of a batch, which is the leading axes of all operands.

    A subclass gives `results`, and computes them as functions of arrays: `cpu`, `cuda` and `tpu` where there is a
    kernel, and `portable` for any other case. Unless it has a better rule, its derivative is that of `portable`.
    """

    ranks: tuple[int, ...] = (2,)  # Of the operands, without the batch.
    square = False  # Whether the first operand must be.
    kinds = dtypes.INEXACT

    def results(self, *avals: ShapedArray, **params: Any) -> list[Result]:
        """Returns the results' types without the batch, and raises if the operands' sizes do not fit."""
        raise NotImplementedError

    def infer(self, *avals: ShapedArray, **params: Any) -> Any:
        if self.ranks[0] == 2:
            check_matrix(self.name, avals[0], self.square)
        self.require(self.kinds, *self.data(avals))
        batches = {aval.shape[: aval.ndim - rank] for aval, rank in zip(avals, self.ranks, strict=True)}
        if len(batches) > 1 or any(aval.ndim < rank for aval, rank in zip(avals, self.ranks)):
            raise ValueError(
                f"{self.name} takes operands with the same batch axes followed by {self.ranks} axes of their own, "
                f"but got {' and '.join(map(str, avals))}."
            )
        batch = batches.pop()
        outs = [ShapedArray((*batch, *shape), dtype) for shape, dtype in self.results(*avals, **params)]
        return outs if self.multiple_results else outs[0]

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return range(avals[position].ndim - self.ranks[position])

    def data(self, avals: Sequence[ShapedArray]) -> Sequence[ShapedArray]:
        """Returns the operands that must share a dtype."""
        return avals

    def portable(self, *args: Array, **params: Any) -> Any:
        """Sends the operands to the host, where LAPACK is."""
        bind = functools.partial(self.bind, **params)
        wide = any(dtypes.bits(dtypes.to_real(x.dtype)) == 64 for x in args)

        def on_host(*values: Array) -> Any:
            with config.enable_x64(wide):
                return bind(*values)

        return pure_callback(on_host, self.infer(*[x.aval for x in args], **params), *args)

    def empty(self, outs: Sequence[ShapedArray], *args: Array, **params: Any) -> Sequence[Array]:
        """Returns the results when an operand has no elements, which no kernel accepts."""
        return list(map(ops.zeros, outs))

    def legalizer(self, target: Target, out: Any, *avals: ShapedArray, **params: Any) -> Callable:
        if not all(aval.size for aval in avals):
            return self.empty if self.multiple_results else lambda out, *xs, **params: self.empty([out], *xs, **params)
        has_kernels = target.platform == "tpu" or (target.platform in ("cpu", "cuda") and target.has_solvers)
        rule = getattr(self, target.platform, self.portable) if has_kernels else self.portable
        return lambda out, *operands, **params: rule(*operands, **params)

    def tangents(self, out: Any, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        """Returns the tangent of `out`."""

        def listed(*args: Array) -> Sequence[Array]:
            results = self.portable(*args, **params)
            return results if self.multiple_results else [results]

        results = jvp(listed, primals, tangents)[1]
        return results if self.multiple_results else results[0]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = self.bind(*primals, **params)
        if all(x.size for x in primals):
            return out, self.tangents(out, primals, tangents, **params)
        return out, list(map(zero_for, out)) if self.multiple_results else zero_for(out)

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, Any]:
        out = self.bind(*all_to_front(args, dims), **params)
        return out, [0] * len(out) if self.multiple_results else 0


padding.rule(MatrixOp)(padding.over_batch(lambda eqn: eqn.primitive.ranks))  # type: ignore[attr-defined]


class Solver(MatrixOp):
    """Solves a system that the other operands describe, for the last, in which it is linear."""

    def side_by_side(self, **params: Any) -> int:
        """Returns the axis, from the end, along which the right-hand sides are independent."""
        return -1

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, Any]:
        if any(dim is not None for dim in dims[:-1]):
            return super().batch(args, dims, **params)
        # One system serves the whole batch, which becomes more right-hand sides.
        axis = args[-1].ndim - 1 + self.side_by_side(**params)
        b = ops.moveaxis(args[-1], dims[-1], axis)
        merged = ops.reshape(b, (*b.shape[:axis], b.shape[axis] * b.shape[axis + 1], *b.shape[axis + 2 :]))
        return ops.reshape(self.bind(*args[:-1], merged, **params), b.shape), axis
