"""Derivatives with respect to the stored values of sparse arguments. They have the arguments' patterns."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.util import like
from mini_jax._core import tree
from mini_jax._core.array import Array
from mini_jax._core.functions import as_argnums
from mini_jax._transforms import derivatives, jacobians
from mini_jax.experimental.sparse._base import Batched, JAXSparse, is_sparse

__all__ = ["grad", "jacfwd", "jacobian", "jacrev", "value_and_grad"]

Argnums = int | Sequence[int]


def _around(data: Array, mat: JAXSparse) -> JAXSparse:
    """Returns derivatives by an array's data with its pattern. The axes of a result in front become batch axes."""
    if not (extra := data.ndim - mat.data.ndim):
        return mat._with_data(data)
    mat = mat if isinstance(mat, Batched) else mat.to_bcoo()
    return tree.map(lambda x: ops.broadcast_to(x, data.shape[:extra] + x.shape), mat)._with_data(data)


def _by_stored_values(transform: Callable, fun: Callable, argnums: Argnums, options: dict[str, Any]) -> Callable:
    """Returns a function that gives a transformation's result, and a function that makes its derivatives sparse."""
    chosen = as_argnums(argnums, "argnums")

    def call(*args: Any, **kwargs: Any) -> tuple[Any, Callable]:
        if not all(-len(args) <= i < len(args) for i in chosen):
            raise TypeError(f"argnums is {argnums}, but the call has {len(args)} positional arguments.")
        varied = {i % len(args): args[i] for i in chosen}

        @like(fun)
        def on_data(*given: Any) -> Any:
            def rebuilt(i: int) -> Any:
                return tree.map(
                    lambda x, data: x._with_data(data) if is_sparse(x) else data, args[i], given[i], is_leaf=is_sparse
                )

            return fun(*[rebuilt(i) if i in varied else x for i, x in enumerate(given)], **kwargs)

        data = tree.map(lambda x: x.data if is_sparse(x) else x, varied, is_leaf=is_sparse)
        result = transform(on_data, argnums, **options)(*[data.get(i, x) for i, x in enumerate(args)])
        inputs = tree.leaves([args[i] for i in chosen], is_sparse)

        def with_patterns(found: Any) -> Any:
            """For each leaf of the function's result there is a derivative by each input, in order."""
            leaves, structure = tree.flatten(found)
            mats = inputs * (len(leaves) // max(len(inputs), 1))
            return structure.unflatten([_around(x, mat) if is_sparse(mat) else x for x, mat in zip(leaves, mats)])

        return result, with_patterns

    return call


def value_and_grad(fun: Callable, argnums: Argnums = 0, has_aux: bool = False, **kwargs: Any) -> Callable:
    """`value_and_grad`, where the gradient by a sparse argument holds the derivative by each of its entries."""
    compute = _by_stored_values(derivatives.value_and_grad, fun, argnums, kwargs | {"has_aux": has_aux})

    @like(fun, "The value and gradient of {name}.")
    def both(*args: Any, **kwargs: Any) -> Any:
        (value, gradient), with_patterns = compute(*args, **kwargs)
        return value, with_patterns(gradient)

    return both


def grad(fun: Callable, argnums: Argnums = 0, has_aux: bool = False, **kwargs: Any) -> Callable:
    """`grad`, where the gradient by a sparse argument holds the derivative by each of its entries."""
    both = value_and_grad(fun, argnums, has_aux, **kwargs)

    @like(fun, "The gradient of {name}.")
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def _jacobian(transform: Callable, fun: Callable, argnums: Argnums, has_aux: bool, options: dict[str, Any]) -> Callable:
    compute = _by_stored_values(transform, fun, argnums, options | {"has_aux": has_aux})

    @like(fun, "The Jacobian of {name}.")
    def blocks(*args: Any, **kwargs: Any) -> Any:
        result, with_patterns = compute(*args, **kwargs)
        return (with_patterns(result[0]), result[1]) if has_aux else with_patterns(result)

    return blocks


def jacfwd(fun: Callable, argnums: Argnums = 0, has_aux: bool = False, **kwargs: Any) -> Callable:
    """`jacfwd`, where a block for a sparse argument is a batch of arrays with its pattern, one for each output."""
    return _jacobian(jacobians.jacfwd, fun, argnums, has_aux, kwargs)


def jacrev(fun: Callable, argnums: Argnums = 0, has_aux: bool = False, **kwargs: Any) -> Callable:
    """Like `jacfwd`, but by rows, which suits few outputs."""
    return _jacobian(jacobians.jacrev, fun, argnums, has_aux, kwargs)


jacobian = jacrev
