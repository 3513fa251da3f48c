"""Attention that is written out gives the same results in tiles as whole. The thresholds are made small here."""

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax, nn
from mini_jax._base import config
from mini_jax._passes.cpu import score_regions, score_tiles

T, S = 37, 29
Q, K, V, BIAS = data(2, T, 4, 4), data(2, S, 4, 4), data(2, S, 4, 3), data(4, T, S)


@pytest.fixture
def small(monkeypatch):
    for name, value in {"LEAST_SCORES": 2 * T * S, "LEAST_PER_HEAD": T * S, "_SHORTEST": 16}.items():
        monkeypatch.setattr(score_regions, name, value)
    monkeypatch.setattr(score_tiles, "_TILE", 10 * S)
    monkeypatch.setattr(score_tiles, "_FEWEST_ROWS", 4)
    jax.clear_caches()
    yield
    jax.clear_caches()


def scores(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q / 2, k)


def weigh(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def causal(q, k, v, bias):
    seen = (jnp.arange(T)[:, None] >= jnp.arange(S) + 2).astype("float32")[None, None]  # Two queries see nothing.
    return weigh(nn.softmax(jnp.where(seen, scores(q, k) + bias, jnp.finfo(q.dtype).min)), v)


def by_hand(q, k, v, bias):
    x = k[0, :, 0] @ q.reshape(-1, 4).T
    terms = jnp.exp(x - x.max(0) + bias[0, 0, 0])
    return (terms.T @ v[0, :, 0]) / terms.sum(0)[:, None]


def grouped_and_capped(q, k, v, bias):
    x = jnp.einsum("btkgh,bskh->btkgs", q.reshape(2, T, 2, 2, 4), k[:, :, :2]).reshape(2, T, 4, S)
    weights = nn.softmax(5 * jnp.tanh(x / 5) + bias.transpose(1, 0, 2))
    return jnp.einsum("btkgs,bskh->btkgh", weights.reshape(2, T, 2, 2, S), v[:, :, :2])


def with_distances_and_dropout(q, k, v, bias):
    distance = jnp.abs(lax.broadcasted_iota("float32", (T, S), 0) - lax.broadcasted_iota("float32", (T, S), 1))
    weights = nn.softmax(scores(q, k) - bias[:, :1, :1] ** 2 * distance)
    return weigh(weights * jax.random.bernoulli(jax.random.key(0), 0.9, weights.shape), v)


def layers(q, k, v, bias):
    layer = jax.jit(lambda x: x + causal(x, k, k, bias))
    return layer(layer(q)) * v.sum()


def gradient(fun):
    return jax.value_and_grad(lambda *args: jnp.sin(fun(*args).astype("float32")).sum(), range(4))


def in_shard_map(q, k, v, bias):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    local = jax.grad(lambda q, k, v: (causal(q, k, v, bias) ** 2).sum(), range(3))
    return jax.shard_map(local, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(q, k, v)


TILED = {
    "causal": gradient(causal),
    "by hand": gradient(by_hand),
    "grouped and capped": gradient(grouped_and_capped),
    "distances and dropout": gradient(with_distances_and_dropout),
    "layers": gradient(layers),
    "checkpoint": gradient(jax.checkpoint(causal)),
    "scan": lambda q, k, v, bias: lax.scan(lambda x, _: (causal(x, k, k, bias), None), q, length=2)[0],
    "vmap": lambda q, *rest: jax.vmap(lambda q: gradient(causal)(q, *rest))(jnp.stack([q, -q])),
    "shard_map": in_shard_map,
    "forward mode": lambda *args: jax.jvp(causal, args, args),
    "second derivatives": lambda *args: jax.jvp(gradient(causal), args, args),
    "softmax both ways": lambda q, k, v, _: weigh(nn.softmax(nn.softmax(scores(q, k), 2), 3), v),
    "averaged weights": lambda q, k, v, _: (weigh(w := nn.softmax(scores(q, k)), v), w.sum((0, 2))),
}
WHOLE = {
    "weights returned": lambda q, k, v, _: (weigh(w := nn.softmax(scores(q, k)), v), w),
    "weights sorted": lambda q, k, v, _: weigh(jnp.sort(nn.softmax(scores(q, k))), v),
    "no softmax": lambda q, k, v, _: weigh(nn.relu(scores(q, k)), v),
    "softmax of everything": lambda q, k, v, _: weigh(nn.softmax(scores(q, k), None), v),
    "too few scores": lambda q, k, v, _: nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0],
}


def both_ways(fun, *args):
    tiled = jax.jit(fun).lower(*args)
    with config.optional_passes(False):
        whole = jax.jit(lambda *args: fun(*args)).lower(*args)
    assert tiled.as_text().count("stablehlo.while") > whole.as_text().count("stablehlo.while")
    return tiled.compile(), whole.compile()


@pytest.mark.parametrize("name", TILED)
def test_results(name, small, scale):
    if name != scale("causal", name):
        assert "dynamic_update_slice" in jax.jit(TILED[name]).lower(Q, K, V, BIAS).as_text()
        return
    tiled, whole = both_ways(TILED[name], Q, K, V, BIAS)
    assert_close(tiled(Q, K, V, BIAS), whole(Q, K, V, BIAS), 2e-4)
    for i, value in enumerate([np.nan, np.inf, np.nan, -np.inf]):
        args = [x.copy() for x in (Q, K, V, BIAS)]
        args[i][1, 28] = value
        assert_close(tiled(*args), whole(*args), 2e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_dtypes(dtype, small, scale, x64):
    if scale(True, False):
        pytest.skip("It runs at full size.")
    args = [x.astype(dtype) for x in (Q, K, V, BIAS)]
    tiled, whole = both_ways(gradient(causal), *args)
    assert_close(tiled(*args)[1], whole(*args)[1])


@pytest.mark.parametrize("name", WHOLE)
def test_what_needs_all_scores_stays_whole(name, small):
    assert "stablehlo.while" not in jax.jit(WHOLE[name]).lower(Q, K, V, BIAS).as_text()


def test_sharded_and_accelerated_programs_stay_whole(small, mesh):
    q = jax.device_put(Q, jax.NamedSharding(mesh, jax.P("x")))
    assert "stablehlo.while" not in jax.jit(causal).lower(q, K, V, BIAS).as_text()
    assert "stablehlo.while" not in jax.jit(causal).trace(Q, K, V, BIAS).lower(lowering_platforms=("cuda",)).as_text()


def test_memory_of_second_derivatives_is_linear_in_the_length():
    first = jax.grad(lambda q: (nn.dot_product_attention(q, q, q, is_causal=True) ** 2).sum())
    lowered = jax.jit(lambda q: jax.jvp(first, (q,), (q,))).lower(jax.ShapeDtypeStruct((1, 2**14, 1, 8), "float32"))
    assert f"{2**14}x{2**14}x" not in lowered.as_text()
