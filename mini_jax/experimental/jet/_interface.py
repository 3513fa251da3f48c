"""`jet` itself: checking the series that users give, and scaling their terms."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import cut
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, to_array
from mini_jax._core.functions import Call, check_callable, flatten_result
from mini_jax._core.sharing import apart
from mini_jax._core.tracing import concrete_value
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import promote
from mini_jax._transforms.own_mesh import own_mesh
from mini_jax.experimental.jet._trace import padded, push


class ZeroSeries(enum.Enum):
    """The series of an argument that does not vary."""

    zero_series = enum.auto()


zero_series = ZeroSeries.zero_series


def fact(n: ArrayLike) -> Array:
    """Returns `n!` as a float: the ratio of the nth derivative to the nth Taylor coefficient."""
    (n,) = promote("fact", n, at_least=dtypes.INEXACT)
    return lax.exp(lax.lgamma(n + 1))


def _order(series: Sequence[Any], title: str) -> int:
    try:
        lengths = {len(terms) for terms in series if terms is not zero_series}
    except TypeError:
        raise TypeError(f"{title}: each argument needs a sequence of terms, as in jet(f, (x,), ((v, 0.0),)).") from None
    if len(lengths) != 1:
        found = f"they have {sorted(lengths)}" if lengths else "no argument has any"
        raise ValueError(f"{title}: all series must have the same number of terms, but {found}.")
    return lengths.pop()


def _is_zero(term: Array) -> bool:
    return term.aval.kind == "0" or ((value := concrete_value(term)) is not None and not np.any(np.asarray(value)))


def _checked_terms(x: Array, given: Sequence[Any], name: str) -> list[Array]:
    """Returns the terms with the type of `x`, or none if it cannot vary."""
    if x.aval.kind in "bx0":
        return []
    terms = [to_array(term, f"{name}: each term") for term in given]
    if x.aval.kind not in dtypes.INEXACT:
        if not all(map(_is_zero, terms)):
            raise TypeError(f"{name} is {x.aval}, and integers do not vary. Pass a float, or give it zero_series.")
        return []
    for k, term in enumerate(terms, 1):
        if term.shape not in (x.shape, ()) or term.aval.kind not in dtypes.REAL + x.aval.kind:
            raise TypeError(f"{name} is {x.aval}, but term {k} of its series is {term.aval}.")
    return [ops.pvary(ops.broadcast_to(ops.convert(t, x.dtype, x.weak_type), x.shape), x.aval.vma) for t in terms]


def _by_factorials(scale: Callable, terms: Sequence[Array], title: str) -> list[Array]:
    """Multiplies or divides term k of a polynomial by k!."""
    if len(terms) > 1 and math.lgamma(len(terms)) > -math.log(dtypes.finfo(terms[0].dtype).tiny):
        raise ValueError(
            f"{title}: {terms[0].dtype} cannot hold the factorial of {len(terms) - 1}. "
            "Use a wider dtype, or Taylor coefficients with factorial_scaled=False."
        )
    return [term if k < 2 else scale(term, float(math.factorial(k))) for k, term in enumerate(terms)]


@api_boundary
def jet(fun: Callable, primals: Sequence[Any], series: Sequence[Any], factorial_scaled: bool = True) -> tuple[Any, Any]:
    """Returns `fun(*primals)`, and its derivatives of orders 1 to K along a curve through `primals`.

    Args:
        series: For each argument, the curve's K derivatives, each shaped like the argument; or `zero_series`.
        factorial_scaled: If false, the terms in and out are Taylor coefficients: the kth derivative over k!.

    The second result is shaped like the first, with a list of K terms in place of each array.
    """
    check_callable(fun, "jet")
    if not isinstance(primals, tuple | list) or not hasattr(series, "__len__") or len(series) != len(primals):
        raise TypeError("jet takes a tuple of arguments, and a series for each: jet(f, (x,), ((v, 0.0),)).")
    call = Call("jet", fun, primals)
    inputs, order, columns = call.arrays(), _order(series, call.title), []
    for terms, (key, subtree) in zip(series, call.subtrees()):
        rows = [] if terms is zero_series else list(map(tree.flatten, terms))
        for _, found in rows:
            if found != subtree:
                name = call.argument_name(key)
                raise TypeError(f"{call.title}: {tree.difference(found, subtree, 'a term', 'the argument', name)}.")
        columns += [[leaves[i] for leaves, _ in rows] for i in range(subtree.num_leaves)]

    def flat(*leaves: Array) -> list[Array]:
        outputs, call.out_tree = flatten_result(call.apply(leaves), call)
        return outputs

    with own_mesh(inputs):
        curves = [
            [x, *_checked_terms(x, column, f"{call.title}: {name}")]
            for x, column, name in zip(inputs, columns, call.leaf_names())
        ]
        results = push(
            flat, [_by_factorials(ops.div, c, call.title) if factorial_scaled else c for c in curves], call.title
        )
        results = [padded(_by_factorials(ops.mul, r, call.title) if factorial_scaled else r, order) for r in results]
    given = [*inputs, *(term for curve in curves for term in curve)]
    results = cut(apart([term for r in results for term in r], given), *map(len, results))[:-1]
    return call.out_tree.unflatten([r[0] for r in results]), call.out_tree.unflatten([r[1:] for r in results])
