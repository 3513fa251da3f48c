import functools
import re

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import NamedSharding, P, lax
from mini_jax.experimental.custom_partitioning import BATCHING, CompoundFactor, SdyShardingRule, custom_partitioning

X, W = data(4, 8), data(8, 6, seed=1)


def put(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def shardings(stand_ins):
    return jax.tree.map(lambda x: x.sharding, stand_ins)


def blockwise(fun, rule, of_blocks=None, **details):
    """Returns `fun`, applied to each block as the compiler proposes, and the list of what it proposed."""

    def partition(mesh, arguments, result):
        seen.append(jax.tree.map(lambda x: x.sharding.spec, (arguments, result)))
        return mesh, of_blocks or fun, shardings(result), shardings(arguments)

    seen, divided = [], custom_partitioning(fun)
    divided.def_partition(partition, sharding_rule=rule, **details)
    return divided, seen


def product(rule, **details):
    def partition(scale, mesh, arguments, result):
        rows, inner = arguments[0].sharding.spec

        def of_blocks(x, w):
            return lax.psum(scale * x @ w, inner), lax.axis_index(rows)[None]

        given = (P(rows, inner), P(inner)), (P(rows), P(rows))
        ins, outs = jax.tree.map(functools.partial(NamedSharding, mesh), given)
        return mesh, of_blocks, outs, ins

    divided = custom_partitioning(lambda x, w, scale=2: (scale * x @ w, jnp.arange(2)), static_argnums=2)
    divided.def_partition(partition, sharding_rule=rule, **details)
    return divided


def rule_for_any_rank(scale, mesh, arguments, results):
    assert (scale, mesh.size, arguments[0].rank, results[1].shape) == (2, 4, 2, [2])
    return "i j, j k -> i k, n", {"reduction_factors": ("j",)}


@pytest.mark.parametrize(
    "divided",
    [
        product("... j, j k -> ... k, n", reduction_factors=("j",), need_replication_factors=("k",)),
        product(SdyShardingRule(((BATCHING, "j"), ("j", "k")), ((BATCHING, "k"), ("n",)))),
        product(rule_for_any_rank),
    ],
)
def test_a_product_sums_its_blocks(divided, mesh):
    args, want = (put(mesh, X, "x", "y"), put(mesh, W, "y")), (2 * X @ W, np.arange(2, dtype="int32"))
    compiled = jax.jit(divided).lower(*args).compile()
    assert_close([compiled(*args), divided(*args), jax.jit(divided)(X, W)], [want] * 3)
    assert not re.search(r"f32\S+ all-gather", compiled.as_text())
    assert compiled.output_shardings[0].spec == P("x")


def test_the_rule_carries_shardings_through_compound_factors(mesh):
    pairs, seen = blockwise(lambda x: x.reshape(len(x), -1, 2).sum(2), "b (i two) -> b i", two=2)
    assert_close(jax.jit(pairs)(put(mesh, X, "y", "x")), X.reshape(4, 4, 2).sum(2))
    assert seen == [((P("y", "x"),), P("y", "x"))]


def test_a_dimension_that_would_be_padded_is_offered_whole(mesh):
    total, seen = blockwise(lambda x: x * 2, "i j -> i j")
    uneven = jax.jit(lambda x: total(lax.with_sharding_constraint(x[:3], NamedSharding(mesh, P("x", "y")))).sum())
    assert_close(uneven(X), 2 * X[:3].sum())
    assert seen[0][0] == (P(None, "y"),)


def test_transformations_and_explicit_axes(explicit_mesh):
    sine, seen = blockwise(jnp.sin, "... -> ...")
    x = put(explicit_mesh, X, "x")
    assert_close(jax.jit(jax.value_and_grad(lambda x: sine(x).sum()))(x), (np.sin(X).sum(), np.cos(X)))
    inside = jax.shard_map(sine, out_specs=P("x"))
    assert_close([jax.jit(jax.vmap(sine))(x), jax.jit(inside)(x)], [np.sin(X)] * 2)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("rule", "details", "words"),
    [
        ("i j", {}, "one '->'"),
        ("(i j -> i", {}, "parentheses"),
        ("i ... -> i", {}, "only come first"),
        ("i i -> i", {}, "twice"),
        ("i j -> i j", {"k": 2}, "no factor"),
        ("i j -> i j", {"reduction_factors": ("j",)}, "in a result"),
        ("i -> i j", {}, "weights is float32.4,8., but the rule names 1"),
        ("i j, k -> i j", {}, "has 2 arguments"),
        ("i (j k) -> i l", {}, "give the sizes"),
        ("i (j k) -> i l", {"j": 3}, "weights has a dimension of 8"),
        ("... j -> ...", {}, "an earlier one"),
        (SdyShardingRule([["i", CompoundFactor("j", "k")]], [["i", "j"]]), {"k": 1}, "by itself"),
    ],
)
def test_a_rule_that_does_not_fit(rule, details, words):
    with pytest.raises(ValueError, match=words):
        blockwise(lambda weights: weights, rule, **details)[0](X)


@pytest.mark.parametrize(
    ("of_blocks", "error", "words"),
    [(lambda x: x[:1], ValueError, "function of blocks gives"), (lambda x: 1 / 0, ZeroDivisionError, "by zero")],
)
def test_an_error_while_partitioning_keeps_its_class(of_blocks, error, words, mesh):
    with pytest.raises(error, match=words):
        jax.jit(blockwise(jnp.sin, "i j -> i j", of_blocks)[0])(put(mesh, X, "x"))
