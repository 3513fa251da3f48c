import numpy as np
from support import data, edges

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax.random._choice import winner_p
from primitive_cases import case

X, LONG = data(2, 5, 3, dtype="float64"), data(2, 35, dtype="float64", low=0.8, high=1.2)
TIES, AWKWARD = data(2, 5, 3, dtype="int8", low=0, high=2), edges()[[5, 4, 7, 0, 4, 11, 2, 12, 5]]
FOLDS = (ops.cumsum, ops.cumprod, ops.cummax, ops.cummin, ops.cumlogsumexp)


def search(right, unrolled=False):
    return lambda rows, queries: ops.searchsorted(ops.sort([rows], rows.ndim - 1)[0], queries, right, unrolled)


CASES = [
    *(case(op.name, lambda x, op=op: op(x, 1), X) for op in FOLDS),
    *(case(f"{op.name}-long-reversed", lambda x, op=op: op(x, 1, True), LONG) for op in FOLDS[:2]),
    *(case(f"{op.name}-edges", lambda x, op=op: op(x, 0), AWKWARD) for op in FOLDS[2:]),
    case("cumprod-zero", lambda x: ops.cumprod(x, 0), np.array([2.0, 0.0, 3.0, 5.0])),
    case("reduce_max-empty", lambda x: ops.reduce_max(x, (1,)), np.zeros((2, 0), "float32")),
    case("cumsum-empty", lambda x: ops.cumsum(x, 1), X[:, :0]),
    case("sort", lambda x: ops.sort([x], 1), X),
    case("sort-two-keys", lambda k, x, y: ops.sort([k, x, y], 1, 2), TIES, X, X * X),
    case("sort-complex", lambda x: ops.sort([x], 0), data(6, dtype="complex128")),
    case("sort-edges", lambda x: [*ops.sort([x], 0), ops.argsort([x], 0, "int32")], AWKWARD),
    case("take_sorted", ops.take_sorted, X, TIES[..., :2].astype("int32")),
    case("top_k", lambda x: ops.top_k(x, 2, 1), X),
    case("approx_top_k", lambda x: lax.approx_max_k(x, 2, 1), X),
    case("winner", lambda x: winner_p.bind(x, axis=1, dtype=np.dtype("int32")), X),
    case("top_k-none", lambda x: ops.top_k(x, 0), X),
    *(case(f"top_k-{x.dtype}", lambda x: ops.top_k(x, x.size), x) for x in (AWKWARD, edges("int8"), edges("bool"))),
    case("searchsorted", search(False), X, X[..., :2] + 0.1),
    case("searchsorted-edges", search(True, True), AWKWARD, edges()),
    case("searchsorted-complex", search(False), np.complex64([1, complex(1, np.nan), 2]), np.complex64([1.5, 2, 1j])),
]
