"""Attention in blocks against the plain form, which `test_normalization.py` checks. Blocks are made small here."""

import functools
import re

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
from mini_jax import nn
from mini_jax.nn._attention import blocks, grid

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture
def both_ways(monkeypatch):
    """Compiles a function with small blocks, and with none."""

    def compiled(fun, args, in_blocks):
        with monkeypatch.context() as patch:
            patch.setattr(grid, "_SIDE", 16)
            patch.setattr(blocks, "_LEAST_SCORES", 0)
            patch.setattr(blocks, "are_long", lambda *_: in_blocks)
            jax.clear_caches()
            return jax.jit(lambda *args: fun(*args)).lower(*args).compile()

    yield lambda fun, *args: (compiled(fun, args, True), compiled(fun, args, False))
    jax.clear_caches()


def operands(targets=40, sources=56, dtype="float32"):
    shapes = (2, targets, 4, 8), (2, sources, 2, 8), (2, sources, 2, 3)
    return [data(*shape, dtype=dtype) for shape in shapes]


def with_gradients(fun):
    def both(*args):
        out, pull_back = jax.vjp(fun, *args)
        cotangents = jax.tree.map(lambda y: data(*y.shape, dtype=y.dtype), out)
        return out, [x for x in pull_back(cotangents) if x.dtype != jax.dtypes.float0]

    return both


def assert_same(got, want, tol=None):
    """An infinity may take the place of a NaN, as sums are taken in another order."""
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert x.dtype == y.dtype
        assert_close(*[np.where(np.isfinite(z), z, np.array(np.nan, z.dtype)) for z in map(np.asarray, (x, y))], tol)


def changed(x, place, value):
    x = x.copy()
    x[place] = value
    return x


def test_everything_at_once_with_awkward_values(both_ways):
    def attend(q, k, v, bias, scale, mask, queries, keys):
        lengths = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
        return nn.dot_product_attention(
            q, k, v, bias, mask, scale=scale, local_window_size=(20, 3), return_residual=True, **lengths
        )

    mask, lengths = data(2, 1, 40, 56, dtype=bool) | np.eye(40, 56, dtype=bool), np.int32([[40, 23], [56, 30]])
    args = [*operands(), data(4, 40, 56), np.float32(0.3), mask, *lengths]
    blocked, plain = both_ways(with_gradients(attend), *args)
    assert " while(" in blocked.as_text() and " while(" not in plain.as_text()
    changes = [
        (0, (), args[0]),
        *[
            (i, (0, position, 1, 2), value)
            for i in range(3)
            for position in (2, -1)
            for value in (np.nan, np.inf, -np.inf)
        ],
        *[
            (3, place, value)
            for place in [(1, 5, 5), (1, 5), (1, 5, 50), (2, 20, slice(0, 16))]
            for value in (np.nan, np.inf, -np.inf, -3e38)
        ],
        *[(5, place, False) for place in [(0, 0, 7), (1,), (..., slice(16, 32))]],
        *[(i, 1, length) for i in (6, 7) for length in (0, 1, 16, 100)],
    ]
    for i, place, value in changes:
        given = [changed(x, place, value) if j == i else x for j, x in enumerate(args)]
        got, want = blocked(*given), plain(*given)
        assert_close(got[0], want[0])
        assert_same(got[1], want[1], 1e-4)


SHORT = np.int32([33, 9])
CASES = {
    "causal": ({"targets": 48, "sources": 48, "dtype": "bfloat16"}, {"is_causal": True}),
    "all seen": ({}, {}),
    "more queries": ({"targets": 70, "sources": 33}, {"local_window_size": 5}),
    "few queries": ({"targets": 5, "sources": 200}, {"key_value_seq_lengths": SHORT}),
    "few keys": ({"targets": 200, "sources": 5}, {"query_seq_lengths": SHORT}),
    "window ahead": ({}, {"local_window_size": (-18, 30)}),
    "mask of keys": ({}, {"mask": np.arange(56) % 40 < 3}),
    "mask of queries": ({}, {"mask": np.arange(40)[:, None] < 17, "bias": data(2, 1, 1, 56)}),
    "scale of heads": ({}, {"scale": data(4, 1, 1)}),
    **{dtype: ({"dtype": dtype}, {"is_causal": True}) for dtype in ("float64", "float16", "float8_e4m3fn")},
}


@pytest.mark.parametrize("name", CASES)
def test_forms(name, both_ways, scale):
    if scale(True, False):
        pytest.skip("It runs at full size.")
    sizes, options = CASES[name]
    args = operands(**sizes)
    blocked, plain = both_ways(with_gradients(functools.partial(nn.dot_product_attention, **options)), *args)
    assert " while(" in blocked.as_text()
    assert_close(blocked(*args), plain(*args))


def causal(q, k, v, bias):
    return nn.dot_product_attention(q, k, v, bias, is_causal=True)


def loss(*args):
    return (causal(*args) ** 2).sum()


gradients = jax.grad(loss, range(4))
TRANSFORMED = {
    "gradient of vmap": jax.grad(
        lambda q, *rest: jax.vmap(lambda q: loss(q, *rest))(q[:, None].repeat(2, 1)).sum(), range(4)
    ),
    "vmap of gradient": lambda q, k, v, bias: jax.vmap(gradients, (0, None, 0, None))(q, k[0], v, bias),
    "vmap of bias": lambda q, k, v, bias: jax.vmap(lambda bias: gradients(q, k, v, bias))(bias),
    "forward mode": lambda *args: jax.jvp(causal, args, args),
    "forward over reverse": lambda *args: jax.jvp(gradients, args, args),
    "reverse over reverse": jax.grad(lambda *args: sum((g**2).sum() for g in gradients(*args)), range(4)),
    "reverse over forward": jax.grad(lambda *args: jax.jvp(loss, args, args)[1], range(4)),
    "transposed twice": lambda *args: jax.linear_transpose(jax.vjp(causal, *args)[1], causal(*args))(args),
    "checkpoint": jax.grad(jax.checkpoint(loss), (1, 3)),
    "infinite slope": lambda q, k, v, _: jax.grad(lambda a: loss(q, k, v, a * jax.numpy.log(np.tri(40, 56))))(1.0),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformations(name, both_ways, scale):
    if scale(True, False):
        pytest.skip("It runs at full size. `_ops/test_rules.py` checks the rules.")
    args = [*operands(dtype="float64"), data(4, 40, 56, dtype="float64")]
    blocked, plain = both_ways(TRANSFORMED[name], *args)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(plain(*args)))
    assert_close(blocked(*args), plain(*args))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [jax.P("x", None, "y"), jax.P(None, None, ("x", "y")), jax.P("x", "y")])
def test_sharded(spec, kind, both_ways, scale):
    if scale(True, False):
        pytest.skip("It runs at full size. `differential/test_thresholds.py` has a sharded case.")
    q, k, v = operands()
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (getattr(jax.sharding.AxisType, kind),) * 2)):
        others = spec if spec[2:] == ("y",) else jax.P(spec[0])
        args = [jax.device_put(q, spec), *jax.device_put([k, v], others), jax.device_put(data(40, 56), jax.P())]
        blocked, plain = both_ways(gradients, *args)
        got = blocked(*args)
        assert_close(got, plain(*args), 1e-4)
    assert got[0].addressable_shards[0].data.size == q.size // 4
    assert (" while(" in blocked.as_text()) == (spec[1] is None)
    assert others != spec or not re.search("all-gather|all-to-all", blocked.as_text())


def test_memory_is_linear_in_the_length():
    q = jax.ShapeDtypeStruct((1, 2**15, 1, 16), "float32")
    compiled = jax.jit(lambda q: nn.dot_product_attention(q, q, q, is_causal=True)).lower(q).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**24


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_keep_the_plain_form(platform):
    q = jax.ShapeDtypeStruct((1, 4096, 1, 16), "float32")
    assert "while" not in jax.jit(gradients).trace(q, q, q, None).lower(lowering_platforms=(platform,)).as_text()


def test_a_traced_window():
    traced = jax.jit(lambda n: nn.dot_product_attention(*operands(), local_window_size=(n, 2)))
    assert_close(traced(3), nn.dot_product_attention(*operands(), local_window_size=(3, 2)))
