"""Extending mini_jax: a new primitive with all its rules, and an interpreter that inverts a traced function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mini_jax.core import ShapedArray
from mini_jax.extend.core import Literal, Primitive
from mini_jax.interpreters import ad, batching, mlir

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax

# The primitive: a running sum along the last axis.
running_sum_p = Primitive("running_sum")
running_sum = running_sum_p.bind


@running_sum_p.def_impl
def evaluate(x: jax.Array) -> np.ndarray:
    return np.cumsum(np.asarray(x), -1, x.dtype)


@running_sum_p.def_abstract_eval
def result_type(x: ShapedArray) -> ShapedArray:
    return x


def jvp_rule(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return running_sum(*primals), running_sum(*tangents)  # It is linear, so it is its own derivative.


def transpose_rule(cotangent: jax.Array, x: ad.UndefinedPrimal) -> list[jax.Array]:
    return [running_sum(cotangent[..., ::-1])[..., ::-1]]


def batching_rule(args: Sequence[jax.Array], dims: Sequence[int]) -> tuple[jax.Array, int]:
    return running_sum(jnp.moveaxis(args[0], dims[0], 0)), 0


ad.primitive_jvps[running_sum_p] = jvp_rule
ad.primitive_transposes[running_sum_p] = transpose_rule
batching.primitive_batchers[running_sum_p] = batching_rule
mlir.register_lowering(running_sum_p, mlir.lower_fun(lambda x: jnp.cumsum(x, -1), multiple_results=False))

# The interpreter: it walks a program backwards. Each rule takes an equation's result and its constant operands.
INVERSES: dict[Primitive, Callable[..., jax.Array]] = {
    lax.exp_p: jnp.log,
    lax.tanh_p: jnp.arctanh,
    lax.mul_p: lambda y, factor: y / factor,
    running_sum_p: lambda y: jnp.diff(y, prepend=0),
}


def inverse(fun: Callable[[jax.Array], jax.Array]) -> Callable[[Any], jax.Array]:
    """Returns the inverse of a chain of invertible operations that keep their operand's type."""

    def inverted(y: Any) -> jax.Array:
        jaxpr = jax.make_jaxpr(fun)(y).jaxpr
        values = {jaxpr.outvars[0]: y}
        for eqn in reversed(jaxpr.eqns):
            (operand,) = (atom for atom in eqn.invars if not isinstance(atom, Literal))
            constants = [atom.val for atom in eqn.invars if isinstance(atom, Literal)]
            values[operand] = INVERSES[eqn.primitive](values[eqn.outvars[0]], *constants)
        return values[jaxpr.invars[0]]

    return inverted


def f(x: jax.Array) -> jax.Array:
    return jnp.exp(2 * running_sum(jnp.tanh(x)))


def main() -> None:
    xs = jnp.array([[0.1, -0.2, 0.3], [0.5, 0.0, -0.5]])
    print(jax.make_jaxpr(f)(xs[0]))
    print("Gradient of the total of running_sum:", jax.jit(jax.grad(lambda x: running_sum(x).sum()))(xs[0]))
    recovered = jax.jit(jax.vmap(inverse(f)))(jax.vmap(f)(xs))
    print("The inverse recovers the input:", bool(jnp.allclose(recovered, xs, atol=1e-5)))


if __name__ == "__main__":
    main()
