import itertools
import operator

import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
import mini_jax.numpy as jnp

ARITHMETIC = "add sub mul truediv floordiv mod pow eq ne lt le gt ge".split()
BITWISE = "and_ or_ xor lshift rshift".split()


class Wrapped:
    def __init__(self, value):
        self.value = value

    def __jax_array__(self):
        return jnp.asarray(self.value)


@pytest.mark.parametrize(("dtype", "names"), [("float32", ARITHMETIC), ("int32", ARITHMETIC + BITWISE)])
def test_operators_take_every_kind_of_operand_on_either_side(dtype, names):
    x, y = data(2, 3, dtype=dtype, low=1, high=4), data(3, dtype=dtype, low=1, high=4)
    others = [(2, 2), (y[0], y[0]), (y, y), (jnp.asarray(y), y), (jnp.asarray(x), x), (Wrapped(y), y)]
    for function, (other, plain) in itertools.product([getattr(operator, name) for name in names] + [divmod], others):
        for got, want in [
            (function(jnp.asarray(x), other), function(x, plain)),
            (function(other, jnp.asarray(x)), function(plain, x)),
        ]:
            assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(got))
            assert_close(got, want)


def test_operators_yield_to_other_types_and_refuse_containers():
    class Unit:
        def __rmul__(self, value):
            return "deferred"

    x = jnp.arange(2)
    assert x * Unit() == "deferred"
    assert operator.eq(x, None) is False and operator.ne(x, "text") is True
    for function, other in (operator.eq, [0, 1]), (operator.add, (0, 1)), (lambda a, b: b * a[1], [0]):
        with pytest.raises(TypeError, match="jnp.asarray"):
            function(x, other)


def test_operators_obey_the_promotion_options():
    x = jnp.ones((2, 3))
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="differ in rank"):
        x + x[0]
    with jax.numpy_dtype_promotion("strict"), pytest.raises(jax.dtypes.TypePromotionError):
        x * x.astype(int)


def test_methods_match_numpys():
    def run(x):
        counts = (x > 0).astype("int32")
        return [
            *(-x, +x, abs(x), ~counts, x @ x.T, x.T, x.mT, x.real, x.imag, x.conj(), x.copy()),
            *(x.reshape(3, 2), x.reshape((-1,)), x.reshape(6, order="F"), x.flatten("F"), x.ravel()),
            *(x.transpose(), x.transpose(1, 0), x.transpose((0, 1)), x[0].transpose(0), x.swapaxes(0, 1)),
            *(x[None].squeeze(), x.diagonal(1), x.trace(), x.dot(x[0]), x.repeat(2, 1), x.clip(0, 1), x.round(1)),
            *(getattr(x, name)(1) for name in "all any argmax argmin argsort cumprod cumsum max mean min".split()),
            *(x.prod(0), x.std(0), x.sum(), x.var(ddof=1), x.take(counts, 1), counts.choose([x, -x], mode="clip")),
            *(x.byteswap().view("int32"), *x, *reversed(x)),
        ]

    x = data(2, 3)
    check(lambda x: run(jnp.asarray(x)), run, x)
    ours = jnp.asarray(x)
    assert_close(ours.compress(np.array([True, False, True]), 1), x[:, ::2])
    assert (ours.itemsize, ours.nbytes) == (4, 24)
    assert round(ours).dtype == np.int32 and round(ours, 1).dtype == np.float32
    assert x[1, 1] in ours and 99 not in ours


def test_numpys_functions_take_an_array():
    x = data(2, 3)
    for function in np.sum, np.mean, np.std, np.argmax, np.argsort, np.transpose, np.round, np.cumsum, np.sin, np.sort:
        assert_close(function(jnp.asarray(x)), function(x))
    assert_close(np.clip(jnp.asarray(x), 0, 1), np.clip(x, 0, 1))


@pytest.mark.parametrize("source", ["bool", "uint8", "int16", "float32", "complex64"])
def test_view_reads_the_same_bytes(source):
    x = data(2, 8, dtype=source)
    targets = ["int8", "uint16", "int32"] + ["complex64", "float32"] * (source in ("float32", "complex64"))
    check(lambda x: [jnp.asarray(x).view(t) for t in targets], lambda x: [x.view(t) for t in targets], x, tol=0)
    assert_close(jnp.asarray(x).view("uint8").view(source), x, tol=0)


def test_iteration_is_lazy_and_keeps_the_type():
    long = jnp.arange(100_000.0)
    assert [float(item) for item in itertools.islice(long, 3)] == [0, 1, 2]
    assert all(row.weak_type for row in jnp.broadcast_to(1.0, (2,)))
    assert_close(jax.grad(lambda x: sum(i * item for i, item in enumerate(x)))(jnp.ones(205)), np.arange(205.0))
    assert [key.shape for key in jax.random.split(jax.random.key(0))] == [(), ()]


def test_an_array_on_one_device_is_one_shard():
    second = jax.devices()[1]
    x = jnp.arange(3).to_device(second)
    (shard,) = x.addressable_shards
    assert (shard.device, shard.index, shard.replica_id) == (second, (slice(None),), 0)
    assert x.is_fully_addressable and x.is_fully_replicated and len(x.global_shards) == 1
    assert x.addressable_data(0).tolist() == [0, 1, 2] and next(iter(x)).device == second


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: operator.setitem(x, 0, 1), TypeError, r"x\.at\[i\]\.set"),
        (lambda x: iter(x[0]), TypeError, "0-d"),
        (lambda x: "a" in x, TypeError, "a number"),
        (lambda x: x in x, ValueError, "isin"),
        (lambda x: x.flat, NotImplementedError, "flatten"),
        (lambda x: x.reshape(), TypeError, r"shape \(\)"),
        (lambda x: x.view("complex64"), ValueError, "whole number"),
        (lambda x: x[0].view("uint8"), ValueError, "whole number"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(jnp.ones(3))
