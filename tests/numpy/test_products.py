import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
from mini_jax import lax
from mini_jax import numpy as jnp

SHAPES = {
    "matmul": [
        [(3,), (3,)], [(2, 3), (3,)], [(3,), (3, 4)], [(5, 2, 3), (3, 4)], [(2, 3), (5, 3, 4)], [(3,), (5, 3, 4)],
        [(5, 1, 2, 3), (4, 3, 2)], [(1, 4, 2, 3), (5, 4, 3, 2)], [(1, 2, 3), (1, 3, 2)], [(2, 0), (0, 3)],
        [(0, 2, 3), (1, 3, 2)],
    ],
    "dot": [[(), ()], [(), (2, 3)], [(3,), (3,)], [(2, 3), (3, 4)], [(2, 4, 3), (5, 3, 2)]],
    "vdot": [[(), ()], [(2, 3), (3, 2)]],
    "inner": [[(), (2,)], [(2, 3), (4, 3)]],
    "outer": [[(), (2,)], [(2, 3), (4,)]],
    "tensordot": [[(2, 3, 4), (3, 4, 5)]],
    "kron": [[(), ()], [(2,), (3,)], [(2, 3), (2,)], [(2,), (2, 1, 3)]],
    "vecdot": [[(3,), (3,)], [(4, 1, 3), (2, 3)]],
    "matvec": [[(2, 3), (3,)], [(4, 1, 2, 3), (5, 3)]],
    "vecmat": [[(3,), (3, 2)], [(5, 3), (4, 1, 3, 2)]],
}  # fmt: skip


@pytest.mark.parametrize("dtype", ["bool", "int8", "float32", "complex64"])
@pytest.mark.parametrize("name", SHAPES)
def test_products_match_numpy(name, dtype):
    pairs = [[data(*shape, dtype=dtype, seed=i) for i, shape in enumerate(pair)] for pair in SHAPES[name]]

    def every(module):
        return lambda pairs: [getattr(module, name)(x, y) for x, y in pairs]

    results = check(every(jnp), every(np), pairs, jit=dtype == "float32")
    assert {out.dtype.name for out in results} == {dtype}


@pytest.mark.parametrize("axes", [0, 1, (2, 0), ([2, 0], [0, 1]), ([-1], [-3])])
def test_tensordot_axes(axes):
    x, y = data(2, 3, 4), data(4, 2, 5)
    assert_close(jnp.tensordot(x, y, axes), np.tensordot(x, y, axes))


@pytest.mark.parametrize("lengths", [(3, 3), (2, 3), (3, 2), (2, 2)])
def test_cross(lengths):
    x, y = data(lengths[0], 4), data(5, 1, lengths[1])
    want = np.cross(
        np.pad(x, [(0, 3 - lengths[0]), (0, 0)]), np.pad(y, [(0, 0), (0, 0), (0, 3 - lengths[1])]), 0, -1, 0
    )
    assert_close(jnp.cross(x, y, 0, -1, 0), want[2] if lengths == (2, 2) else want)


def test_result_types(tier):
    small = np.int8([100, 100])
    assert jnp.dot(small, small, preferred_element_type="int32") == 20000
    assert jnp.dot(small, np.uint8([200, 1])) == 20100
    assert jnp.matmul(small, np.float16([0.5, 0.25])).dtype == np.float16
    assert jnp.dot(2.0, np.float16([1])).dtype == np.float16
    assert jnp.dot(2.0, small).weak_type and not jnp.dot(2.0, 3.0, preferred_element_type="float32").weak_type
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="matmul.*strict"):
        jnp.matmul(small, np.float32([1, 2]))


SUMS = {
    "ij,jk": [(2, 3), (3, 4)],
    "ij,jk->ki": [(2, 3), (3, 4)],
    "ba": [(2, 3)],
    "ii": [(3, 3)],
    "iji->j": [(3, 2, 3)],
    "iii,ij->j": [(2, 2, 2), (2, 3)],
    " i j , k -> k ": [(2, 3), (4,)],
    ",i": [(), (3,)],
    "...ij,...jk": [(5, 1, 2, 3), (4, 3, 2)],
    "i...,i...->...": [(2, 1, 3), (2, 4, 1)],
    "bhqd,bhkd->hbqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "ij,ij->i": [(2, 1), (2, 3)],
    "ij,jj->i": [(2, 0), (0, 0)],
    "ab,bc,cd,d->a": [(2, 3), (3, 4), (4, 5), (5,)],
    "ia,ib,ic->abc": [(2, 3), (2, 4), (2, 5)],
}


@pytest.mark.parametrize("dtype", ["bool", "int32", "float32", "complex64"])
def test_einsum_matches_numpy(dtype):
    operands = [[data(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)] for shapes in SUMS.values()]

    def every(module):
        return lambda operands: [module.einsum(subscripts, *args) for subscripts, args in zip(SUMS, operands)]

    check(every(jnp), every(np), operands, jit=dtype == "float32")


def test_einsum_forms_and_paths():
    args = data(2, 30), data(30, 40), data(40)
    want = args[0] @ args[1] @ args[2]
    path, report = jnp.einsum_path("ij,jk,k", *args)
    assert path == [(1, 2), (0, 1)] and "ij,jk,k->i" in str(report)
    for optimize in (True, False, "greedy", path, [(0, 1, 2)], np.einsum_path("ij,jk,k", *args)[0]):
        assert_close(jnp.einsum("ij,jk,k", *args, optimize=optimize), want, 1e-4)
    assert_close(jnp.einsum(args[0], [..., 1], args[1], [1, 2], args[2], [2]), want, 1e-4)
    assert_close(jnp.einsum(args[0], [7, 3], [3, 7]), args[0].T)
    assert_close(jnp.einsum("ii->i", np.float32([[1, np.inf], [np.nan, 2]])), [1, 2])


def test_einsum_calls_a_given_product():
    def doubled(x, y, numbers, precision, preferred_element_type):
        return 2 * lax.dot_general(x, y, numbers, precision, preferred_element_type)

    assert jnp.einsum("i,i", np.float32([1, 2]), np.float32([3, 4]), _dot_general=doubled) == 22


A = data(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jnp.matmul(A, A), TypeError, "sizes 3 and 2"),
        (lambda: jnp.matmul(1.0, A), ValueError, "at least 1 and 2 axes"),
        (lambda: jnp.matmul(data(2, 3, 3), data(4, 3, 3)), ValueError, "cannot be broadcast"),
        (lambda: jnp.dot([1.0], A), TypeError, "list"),
        (lambda: jnp.dot(A, A.T, precision="best"), ValueError, "precision cannot be 'best'"),
        (lambda: jnp.vecdot(A, A.T), ValueError, "sizes 3 and 2"),
        (lambda: jnp.tensordot(A, A, 3), TypeError, "3 axes"),
        (lambda: jnp.cross(data(4), data(4)), ValueError, "length 2 or 3"),
        (lambda: jnp.outer(A, A, out=A), NotImplementedError, "immutable"),
        (lambda: jnp.einsum("ij,jk", A), ValueError, "2 operands, not 1"),
        (lambda: jnp.einsum("ij,jk", A, A), ValueError, "'j' has both size 3 and size 2"),
        (lambda: jnp.einsum("i", A), ValueError, "does not name the 2 axes"),
        (lambda: jnp.einsum("ij->k", A), ValueError, "must come from an operand"),
        (lambda: jnp.einsum("i..j", A), ValueError, "at most one"),
        (lambda: jnp.einsum("ij,ij,ij", A, A, A, optimize="best"), ValueError, "optimize takes"),
        (lambda: jnp.einsum("ij,ij", A, A, optimize=[(0, 2)]), ValueError, "does not reduce"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
