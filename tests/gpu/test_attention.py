"""`implementation="cudnn"` against plain attention in float32.

Without an NVIDIA GPU, the program for one runs with a stand-in for the kernels that follows their protocol.
"""

import functools

import numpy as np
import pytest
from support import data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import nn
from mini_jax._backend.executable import Executable
from mini_jax._core.array import to_array
from mini_jax.nn._attention import cudnn

HAS_GPU = jax.default_backend() == "gpu"
REHEARSED = "[window, ragged]", "[bias, causal, odd]"
by_cudnn = functools.partial(nn.dot_product_attention, implementation="cudnn")


def stand_in(target, config, operands, out):
    q, k, v, *rest = operands
    is_backward, has_bias, kind = target.endswith("Backward"), "Bias" in target, config["mask_type"]
    log_sum, cotangent = (rest.pop(0), rest.pop(0)) if is_backward else (None, None)
    bias = [rest.pop(0)] if has_bias else []
    result = rest.pop(0) if is_backward else None
    (batch, targets, heads, _), (_, sources, groups, _) = q.shape, k.shape
    assert config["intermediate_tensor_shape"]["dimensions"] == [batch, heads, targets, sources]
    assert len(rest) == 2 * ("PADDING" in kind) and q.shape[3] == v.shape[3]
    assert all(b.shape[2:] == (targets, sources) and b.dtype == q.dtype and not (targets | sources) % 2 for b in bias)
    rows, columns = np.ogrid[:targets, :sources]
    seen = (columns <= rows) | ("CAUSAL" not in kind)
    if window := config["sliding_window_length"]:
        assert "CAUSAL" in kind and not bias and (rest or targets <= sources)
        seen &= columns > rows - window
    if rest:
        seen = seen & (rows < rest[0][:, None, None, None]) & (columns < rest[1][:, None, None, None])
    q, k, v = (jnp.repeat(x.astype("float32"), heads // x.shape[2], 2) for x in (q, k, v))
    scores = jnp.where(seen, config["fmha_scale"] * jnp.einsum("btnh,bsnh->bnts", q, k) + sum(bias), -np.inf)
    log_sum = log_sum if is_backward else nn.logsumexp(scores, 3)
    weights = jnp.where(seen, jnp.exp(scores - log_sum[..., None]), 0)
    found = [jnp.einsum("bnts,bsnh->bnth", weights, v), log_sum]
    if is_backward:
        cotangent = cotangent.astype("float32")
        slopes = weights * (jnp.einsum("btnh,bsnh->bnts", cotangent, v) - (cotangent * result).sum(3).mT[..., None])
        dk, dv = (
            jnp.einsum("bnts,btnh->bnsh", *pair) for pair in ((slopes * config["fmha_scale"], q), (weights, cotangent))
        )
        found = [config["fmha_scale"] * jnp.einsum("bnts,bsnh->bnth", slopes, k)]
        found += [x.reshape(batch, groups, -1, *x.shape[2:]).sum(2) for x in (dk, dv)]
        found += [slopes.sum([axis for axis in (0, 1) if b.shape[axis] == 1], keepdims=True) for b in bias]
    return [x.astype(aval.dtype) for x, (aval, _) in zip(found, out)]


def lowered_for_cuda(fun, *args):
    return jax.jit(fun).trace(*args).lower(lowering_platforms=("cuda",))


@pytest.fixture
def run(monkeypatch, request, scale):
    if HAS_GPU:
        yield lambda fun, *args: jax.tree.leaves(jax.jit(fun)(*args))
        return
    if scale(not request.node.name.endswith(REHEARSED), False):
        pytest.skip("It is rehearsed only at full size.")
    monkeypatch.setattr(cudnn, "_call", stand_in)
    yield lambda fun, *args: Executable(lowered_for_cuda(fun, *args)._lowering)(list(map(to_array, args)))
    jax.clear_caches()


def compare(run, use, *args):
    """`use(attention, *args)` has the same results and gradients with either attention."""

    def fun(attention):
        def both(*args):
            out, pull_back = jax.vjp(functools.partial(use, attention), *args)
            return out, pull_back(jax.tree.map(lambda y: data(*y.shape, dtype="bfloat16").astype(y.dtype), out))

        return both

    got = run(fun(by_cudnn), *args)
    with jax.default_matmul_precision("highest"):
        want = jax.jit(fun(nn.dot_product_attention))(*[np.asarray(x, np.float32) for x in args])
    errors = []
    for x, y in zip(got, jax.tree.leaves(want), strict=True):
        assert (x.shape, x.dtype) == (y.shape, args[0].dtype)
        x, y = (
            np.maximum(np.asarray(z, np.float32), -1e4) for z in (x, y)
        )  # The residual of a query that sees nothing.
        errors.append(float(np.max(np.abs(x - y) / (np.abs(y) + max(np.abs(y[y > -1e4]).max(initial=0), 0.5)))))
    assert np.max(errors) < 0.02, errors
    return got


def operands(
    batch=2, targets=192, sources=192, heads=4, groups=4, width=64, value_width=None, dtype="bfloat16", bias=None
):
    shapes = [(targets, heads, width), (sources, groups, width), (sources, groups, value_width or width)]
    arrays = [data(batch, *shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
    return arrays + ([] if bias is None else [data(*bias, dtype=dtype)])


CAUSAL, SHORT, EMPTY = {"is_causal": True}, np.int32([150, 37]), np.int32([0, 500])
RAGGED = {"query_seq_lengths": SHORT, "key_value_seq_lengths": SHORT[::-1]}
PADDED_IN_FRONT = (np.arange(192) >= SHORT[:, None])[:, None, None]
BIASES = [(2, 4, 192, 192), (4, 192, 192), (2, 1, 192, 192), (192, 192), (4, 1, 192)]
# fmt: off
CASES = {
    "causal, grouped, residual": ({"groups": 2}, CAUSAL | {"return_residual": True, "scale": 0.2}),
    "window, ragged": ({}, RAGGED | {"local_window_size": (20, 0), "return_residual": True}),
    "bias, causal, odd": ({"targets": 67, "sources": 131, "bias": (4, 67, 131), "value_width": 32}, CAUSAL),
    "blind rows": ({"dtype": "float16", "groups": 2}, CAUSAL | {"mask": PADDED_IN_FRONT, "return_residual": True}),
    "empty sequences": ({}, {"query_seq_lengths": EMPTY[::-1], "key_value_seq_lengths": EMPTY[::-1] // 5}),
    "plain": ({}, {}),
    "float16": ({"dtype": "float16"}, CAUSAL),
    "long": ({"batch": 1, "targets": 1024, "sources": 1024}, CAUSAL),
    "odd lengths": ({"targets": 67, "sources": 131}, {}),
    "more queries": ({"sources": 100}, CAUSAL),
    "more keys": ({"targets": 100}, CAUSAL),
    "one query": ({"targets": 1}, {"key_value_seq_lengths": SHORT}),
    "one query, mask": ({"targets": 1}, {"mask": PADDED_IN_FRONT}),
    "one key": ({"targets": 1, "sources": 1}, {}),
    "one head of keys": ({"groups": 1}, {}),
    **{f"width {width}": ({"width": width}, CAUSAL) for width in (8, 40, 128, 256)},
    "wider keys": ({"width": 192, "value_width": 128}, CAUSAL),
    "mask": ({}, {"mask": data(2, 1, 192, 192, dtype=bool)}),
    "mask, blind rows": ({}, CAUSAL | {"mask": PADDED_IN_FRONT}),
    "mask, ragged": ({}, RAGGED | {"mask": data(192, 192, dtype=bool)}),
    "constant bias": ({}, {"bias": np.where(PADDED_IN_FRONT, 0, -np.inf).astype("float32")}),
    **{f"bias {shape}": ({"bias": shape}, {}) for shape in BIASES},
    "bias, grouped": ({"bias": (4, 192, 192), "groups": 2, "dtype": "float16"}, {}),
    "bias, long, causal": ({"targets": 640, "sources": 640, "bias": (4, 640, 640)}, CAUSAL),
    "bias, ragged": ({"bias": (4, 192, 192)}, RAGGED),
    "bias, window": ({"bias": (4, 192, 192)}, CAUSAL | {"local_window_size": 30}),
    "window": ({}, CAUSAL | {"local_window_size": 30}),
    "window of one": ({}, {"local_window_size": 0}),
    "window, more queries": ({"sources": 100}, {"local_window_size": (30, 0)}),
    "window, more keys": ({"targets": 100}, {"local_window_size": (30, 0)}),
    "window on both sides": ({}, {"local_window_size": (30, 10)}),
    "ragged": ({}, RAGGED),
    "ragged, causal, grouped": ({"groups": 2}, RAGGED | CAUSAL),
    "ragged queries": ({}, {"query_seq_lengths": SHORT}),
    "no keys": ({}, {"key_value_seq_lengths": EMPTY}),
    "scale in an array": ({}, {"scale": np.array(0.125)}),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, run):
    sizes, options = CASES[name]
    compare(run, lambda attention, *args: attention(*args, **options), *operands(**sizes))


@pytest.mark.skipif(not HAS_GPU, reason="It needs the kernels.")
@pytest.mark.parametrize("bias", [None, (4, 192, 192)])
def test_eagerly(bias):
    args = operands(bias=bias)
    compare(lambda fun, *args: jax.tree.leaves(fun(*args)), lambda attention, *args: attention(*args, **CAUSAL), *args)


def test_mapped(run):
    def mapped(attention, q, k, v, bias):
        def gradient(q, v):
            return jax.grad(lambda bias: attention(q, k, v, bias).astype("float32").sum())(bias)

        return jax.vmap(lambda q, v: attention(q, k, v, bias, **CAUSAL), (1, 0))(q, v), jax.vmap(gradient, (1, 0))(
            *jax.lax.stop_gradient((q, v))
        )

    q, k, v, bias = operands(targets=64, sources=64, bias=(4, 64, 64))
    args = np.stack([q, -q, q[::-1]], 1), k, np.stack([v, v[::-1], -v]), bias
    compare(run, lambda attention, q, k, v, bias: jax.vmap(lambda q, v: attention(q, k, v, bias), (1, 0))(q, v), *args)
    got, want = (
        run(lambda *args: mapped(attention, *args), *args)  # noqa: B023
        for attention in (by_cudnn, nn.dot_product_attention)
    )
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(np.asarray(x, np.float32), np.asarray(y, np.float32), 0.05, 0.15)


def test_checkpointed_layers(run):
    def layers(attention, q, k, v):
        step = jax.checkpoint(lambda x, _: (attention(x, k, v, **CAUSAL), None))
        return jax.lax.scan(step, q, length=2)[0]

    compare(run, layers, *operands(targets=64, sources=64))


@pytest.mark.skipif(jax.device_count() < 2, reason="It needs several devices.")
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, None, "x")])
def test_sharded(run, spec):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    q, *others = operands(targets=64, sources=64, groups=1, bias=(64, 64))
    args = [jax.device_put(x, jax.NamedSharding(mesh, spec if x is q else jax.P())) for x in (q, *others)]
    out = compare(run, lambda attention, *args: attention(*args), *args)[0]
    assert out.addressable_shards[0].data.size == out.size // 2
    assert "sdy.manual_computation" in lowered_for_cuda(by_cudnn, *args).as_text()


@pytest.mark.skipif(not HAS_GPU, reason="It needs the kernels.")
def test_no_scores_are_stored():
    q = jax.ShapeDtypeStruct((4, 4096, 8, 64), "bfloat16")
    gradient = jax.grad(lambda q: by_cudnn(q, q, q, **CAUSAL).astype("float32").sum())
    assert jax.jit(gradient).lower(q).compile().memory_analysis().temp_size_in_bytes < 2e8


def test_the_calls():
    gradient = jax.grad(lambda *args: by_cudnn(*args, **CAUSAL).astype("float32").sum(), (0, 3))
    text = lowered_for_cuda(gradient, *operands(bias=(4, 192, 192))).as_text()
    assert text.count("__cudnn$fmhaScaleBiasSoftmax") == 2 and "SoftmaxBackward" in text and "dot_general" not in text


def squares(q):
    return (by_cudnn(q, q, q) ** 2).sum()


@pytest.mark.parametrize(
    ("fun", "sizes", "message"),
    [
        (squares, {"dtype": "float32"}, "float16 or bfloat16, not float32"),
        (squares, {"width": 12}, "multiple of 8 and at most 256, not 12"),
        (squares, {"width": 264}, "not 264"),
        (lambda q: jax.jvp(squares, (q,), (q,)), {}, "no forward mode"),
        (jax.grad(lambda q: jax.grad(squares)(q).sum()), {}, "no second derivatives"),
    ],
)
def test_refusals(fun, sizes, message):
    with pytest.raises(NotImplementedError, match=message):
        lowered_for_cuda(fun, operands(**sizes)[0])


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_other_platforms_are_refused(platform):
    with pytest.raises(NotImplementedError, match="needs an NVIDIA GPU"):
        jax.jit(squares).trace(operands()[0]).lower(lowering_platforms=(platform,))
