"""Exports with symbolic shapes, against the same functions on fixed shapes."""

import operator

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
from mini_jax import export, lax, nn
from mini_jax import numpy as jnp
from mini_jax._base.errors import InconclusiveDimensionOperation
from mini_jax._core.types import max_dim

W, KEY = data(4, 4), jax.random.key(0)


# Each takes float32[b, 4].
FAMILIES = {
    "arithmetic": [
        lambda x: jnp.tanh(x @ W + 1) * x[0],
        lambda x: jnp.where(x > 0, x, 0.1).clip(-1, 1) ** 2,
        lambda x: x / x.shape[0] + x.shape[0] * 0.5 - jnp.sqrt(x.size),
        lambda x: jnp.einsum("ij,kj->ik", x, x),
        lambda x: jnp.einsum("ij,jk,lk->il", x, W, x),
        lambda x: jnp.outer(x[:, 0], x[:, 1]) + jnp.dot(x, x.T),
        lambda x: x.astype(jnp.int32) % x.shape[0],
        lambda x: jnp.array([x.shape[0], 3]),
        lambda x: jnp.asarray(x.shape[0], jnp.float32),
        lambda x: jax.scipy.special.gammaln(abs(x) + 1) + lax.erf(x),
    ],
    "reductions": [
        lambda x: (x.sum(), x.max(0), x.min(1), x.prod(0), (x > 0).any(0)),
        lambda x: (x.mean(), x.mean(0), x.var(0), x.std(), jnp.nanmean(x, 0)),
        lambda x: (x.argmax(0), x.argmin()),
        lambda x: (x.cumsum(0), x.cumsum(1), lax.cummax(x, 0)),
        lambda x: (jnp.sort(x, 0), jnp.argsort(x, 0), jnp.sort(x, 1)),
        lambda x: (lax.top_k(x, 2), lax.top_k(x.T, x.shape[0])),
        lambda x: jnp.linalg.norm(x, axis=0),
        lambda x: jnp.average(x, 0, abs(x)),
        lambda x: jnp.count_nonzero(x > 0, 0),
        lambda x: jnp.diff(x, axis=0),
        lambda x: jnp.median(x, 0),
        lambda x: jnp.searchsorted(jnp.sort(x[:, 0]), x[:, 1]),
    ],
    "shapes": [
        lambda x: (x.reshape(-1), x.reshape(2, -1), x.reshape(x.shape[0], 2, 2), x.ravel(), x.T),
        lambda x: (jnp.concatenate([x, x]), jnp.stack([x, x], 1), jnp.vstack([x, W])),
        lambda x: (jnp.tile(x, (2, 1)), jnp.tile(W, (x.shape[0], 1))),
        lambda x: (jnp.repeat(x, 2, 0), jnp.repeat(W, x.shape[0], 0)),
        lambda x: (jnp.pad(x, 1), jnp.pad(x, ((x.shape[0], 0), (0, 0)))),
        lambda x: [jnp.pad(x, 3, mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
        lambda x: (jnp.array_split(x, 2), jnp.split(x, [1, 3]), jnp.concatenate(x), jnp.diagonal(x, 1), jnp.trace(x)),
        lambda x: (jnp.tril_indices(x.shape[0]), jnp.triu_indices(x.shape[0], 1)),
        lambda x: [jax.image.resize(x, (x.shape[0] + 2, 3), method) for method in ("linear", "nearest")],
        lambda x: (jnp.flip(x), jnp.expand_dims(x, 1).squeeze(1), jnp.broadcast_to(x, (3, *x.shape))),
        lambda x: jnp.roll(x, 2, 0),
        lambda x: (jnp.split(x, 2, 1), jnp.split(x.reshape(-1), 2)),
        lambda x: (jnp.zeros_like(x), jnp.ones(x.shape), jnp.full(x.shape[0], 2.0), jnp.full(2, x.shape[0])),
        lambda x: (jnp.arange(x.shape[0]), jnp.arange(1, 2 * x.shape[0], 3), jnp.arange(x.shape[0], 0, -1)),
        lambda x: jnp.linspace(0, 1, x.shape[0]),
        lambda x: (jnp.eye(x.shape[0]), jnp.tril(x), jnp.triu(x @ x.T, 1)),
        lambda x: (jnp.diag(x[:, 0]), jnp.diagonal(x @ x.T), jnp.trace(x @ x.T)),
    ],
    "indexing": [
        lambda x: (x[0], x[-1], x[:, 1], x[..., None], x[x.shape[0] - 1]),
        lambda x: (x[1:], x[:-1], x[::2], x[::-1], x[:2], x[-2:], x[: x.shape[0] // 2], x[3:0:-2]),
        lambda x: (x[1:][::2], x[1:][::-1], x[:: x.shape[0]], lax.dynamic_slice(x, (9, 9), (x.shape[0], 2))),
        lambda x: (x[jnp.array([0, -1])], x[jnp.arange(x.shape[0]), x.argmax(1)], x[:, jnp.array([1, 0])]),
        lambda x: (jnp.take(x, jnp.array([0, 9]), 0, fill_value=0), jnp.take_along_axis(x, x.argsort(0), 0)),
        lambda x: (x.at[0].set(1), x.at[:, 1].add(2), x.at[1:].mul(3), x.at[x.argmax(0), 0].max(4)),
        lambda x: lax.dynamic_slice(x, (0, x.argmax() % 7), (x.shape[0], 2)),
        lambda x: lax.dynamic_update_slice(x, x[:, :2], (0, x.argmax() % 4)),
        lambda x: (lax.slice_in_dim(x, 1, x.shape[0]), lax.index_in_dim(x, 0)),
        lambda x: jax.ops.segment_sum(x, x.argmax(1), 4),
    ],
    "networks": [
        lambda x: (nn.softmax(x, 0), nn.log_softmax(x), nn.gelu(x), nn.relu(x), nn.logsumexp(x, 0)),
        lambda x: (nn.standardize(x, 0), nn.one_hot(x.argmax(0), x.shape[0]), nn.glu(x)),
        lambda x: nn.dot_product_attention(*[x[None, :, None]] * 3, is_causal=True),
        lambda x: lax.conv(x[:, None, None], W[None, None, :1, :2], (1, 1), "SAME"),
        lambda x: lax.conv(x[None, None], W[None, None, :3, :3], (2, 2), "SAME"),
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2), (1, 2), "VALID"),
        lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 2), "SAME"),
        lambda x: (jax.random.normal(KEY, x.shape), jax.random.bernoulli(KEY, 0.5, x.shape)),
        lambda x: jax.random.key_data(jax.random.split(KEY, x.shape[0])),
        lambda x: (jax.random.categorical(KEY, x), jax.random.randint(KEY, x.shape, 0, 9)),
        lambda x: (jnp.fft.rfft(x), jnp.linalg.svdvals(x), jnp.linalg.qr(x, "r")),
        lambda x: jnp.linalg.cholesky(x @ x.T + 9 * jnp.eye(x.shape[0])),
        lambda x: jnp.linalg.solve(x[:, :, None] * x[:, None] + 9 * jnp.eye(4), x[..., None]),
    ],
    "control flow": [
        lambda x: lax.scan(lambda total, row: (total + row, total), jnp.zeros(4), x),
        lambda x: lax.scan(lambda total, row: (total + row, total), x[0], x, reverse=True),
        lambda x: lax.scan(lambda total, column: (total + column, total), x[:, 0], x.T),
        lambda x: lax.fori_loop(0, x.shape[0], lambda i, total: total + x[i], x[0]),
        lambda x: lax.while_loop(lambda y: y.sum() < 50, lambda y: y + jnp.ones(y.shape), x),
        lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.zeros_like, x),
        lambda x: (lax.map(jnp.sum, x), jax.vmap(jnp.dot)(x, x)),
    ],
    "gradients": [
        jax.grad(lambda x: nn.log_softmax(x @ W)[:, 0].mean()),
        jax.grad(lambda x: (x[1:] * x[:-1]).sum() + x[::2].sum() + x.max(0).sum()),
        jax.grad(lambda x: lax.scan(lambda total, row: (jnp.sin(total + row), total), x[0], x)[1].sum()),
        jax.grad(lambda x: (jnp.concatenate([x, x]).cumsum(0) ** 2).sum() + x[x.argmax(0)].sum()),
        jax.grad(lambda x: (lax.conv(x[:, None, None], W[None, None, :1, :2], (1, 1), "SAME") ** 2).sum()),
        jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2), (1, 2), "VALID").sum()),
    ],
}


def spec(text, *constraints):
    return jax.ShapeDtypeStruct(export.symbolic_shape(text, constraints=constraints), np.float32)


@pytest.mark.parametrize("functions", FAMILIES.values(), ids=FAMILIES)
def test_everyday_functions(functions):
    def everything(x):
        return jax.tree.leaves([f(x) for f in functions])

    loaded = export.deserialize(export.export(jax.jit(everything))(spec("b, 4")).serialize())
    for rows in (1, 5):
        x = data(rows, 4)
        for got, want in zip(loaded.call(x), everything(jnp.asarray(x)), strict=True):
            assert_close(got, np.asarray(want), 1e-4)


@pytest.mark.parametrize(
    ("shape", "complaint"),
    [
        ((4, 3, 4), "whole number"),
        ((0, 2, 0), "at least 1"),
        ((4, 2, 5), r"args\[0\] must be float32\[b,2\*d,b\] \(with b = 4, d = 1\), but is float32\[4,2,5\]"),
        ((2, 6, 2), "constraint 'b >= d'"),
        ((2, 2), "must be float32"),
    ],
)
def test_shapes_are_checked_at_the_call(shape, complaint):
    blob = export.export(jax.jit(jnp.sum))(spec("b, 2*d, b", "b >= d")).serialize()
    with pytest.raises(ValueError, match=complaint):
        export.deserialize(blob).call(np.ones(shape, np.float32))


def test_a_symbolic_export_is_differentiated_and_exported_again():
    blob = export.export(jax.jit(lambda x: jnp.sin(x[1:]) * x.shape[0]))(spec("b")).serialize(vjp_order=1)
    inner = export.deserialize(blob)
    slope = jax.grad(lambda x: inner.call(x.reshape(-1)).sum())
    outer, x = export.export(jax.jit(slope))(spec("n, 2")), data(3, 2)
    want = 6 * np.cos(x)
    want[0, 0] = 0
    assert_close(slope(x), want)
    assert_close(outer.call(x), want)


@pytest.mark.parametrize(
    ("text", "like", "want"),
    [
        ("b, ...", (2, 3, 4), "(b, 3, 4)"),
        ("(_, 2*d + 1)", (2, None), "(2, 2*d + 1)"),
        ("(a + 1) * (a - 1)", None, "(a^2 - 1,)"),
        ("in, floordiv(4*in + 2, 2), mod(2*in, 2), max(in, 0),", None, "(in, 2*in + 1, 0, in)"),
        ("()", None, "()"),
        (None, (1,), "(1,)"),
    ],
)
def test_reading_shapes(text, like, want):
    assert str(export.symbolic_shape(text, like=like)) == want


MALFORMED = ["a b", "a,,b", "2.5", "a / 2", "f(a, 1)", "a.b", "_", "a ^ b", "mod(a, 0)", "(a", "a # b", "0x10", 3]
TOO_LARGE = ["(a + b + c + d)^64", "((9^64)^64)^64", "(" * 9999 + "a" + ")" * 9999, "-" * 9999 + "a", "9" * 9999]


@pytest.mark.parametrize("text", MALFORMED + TOO_LARGE, ids=lambda text: str(text)[:20])
def test_what_is_no_shape(text):
    with pytest.raises(ValueError):
        export.symbolic_shape(text)


def test_constraints_decide_comparisons():
    a, b, c = export.symbolic_shape("a, b, c", constraints=["a >= b + 8", "b >= c", "mod(c, 2) == 0"])
    assert a > c and a >= 9 and a * b >= b and a // 2 <= a and c % 2 == 0 and max_dim(a, c) == a and a != b
    with pytest.raises(InconclusiveDimensionOperation, match="b > c"):
        operator.gt(b, c)
    with pytest.raises(ValueError, match="different symbolic scopes"):
        a + export.symbolic_shape("a")[0]
    with pytest.raises(ValueError, match="cannot be found"):
        export.export(jax.jit(jnp.sum))(spec("a * b"))


def test_a_proof_combines_four_constraints():
    a, e = export.symbolic_shape("a, e", constraints=["a >= b + 1", "b >= c + 1", "c >= d + 1", "d >= e + 1"])
    assert a >= e + 4


def test_the_search_for_a_proof_is_bounded():
    text = "floordiv(floordiv(1, b) + b, 3) * (5 + (a - b) * floordiv(b, -2)) * (8 - a)"
    (size,) = export.symbolic_shape(text, constraints=["a >= 2"])
    with pytest.raises(InconclusiveDimensionOperation):
        operator.ge(size, 0)
    assert len(size.scope._prover._known) < 3000


def test_sizes_of_different_scopes_hash_apart():
    sizes = [export.symbolic_shape("b")[0] for _ in range(100)]
    assert len({hash(size) for size in sizes}) == 100
    assert all(hash(size + 1 - 1) == hash(size) for size in sizes)


def test_strided_layers_agree_about_their_sizes():
    def block(x):
        wide, narrow = (lax.conv(x, W[None, None, :n, :n], (2, 2), "SAME") for n in (3, 1))
        return wide + narrow + x[:, :, ::2, ::2]

    out = jax.eval_shape(lambda x: block(block(block(x))), spec("1, 1, h, w"))
    assert str(out.shape) == "(1, 1, floordiv(h + 7, 8), floordiv(w + 7, 8))"


def test_every_constraint_is_checked_or_refused():
    with pytest.raises(ValueError, match="no argument's shape gives n"):
        export.export(jnp.sin)(spec("m", "m >= n + 4"))
    exported = export.export(jnp.sin)(spec("a, b", "max(a, b) == 4", "a == b", "unused >= 2"))
    assert exported.call(np.ones((4, 4), "f4")).shape == (4, 4)
    with pytest.raises(ValueError, match=r"constraint 'max\(a, b\) == 4'"):
        exported.call(np.ones((3, 3), "f4"))
