"""Programs that use the host's memory. Each is a function of `put`, which moves a value, or else does nothing."""

from typing import NamedTuple

import numpy as np

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.ad_checkpoint import checkpoint_name
from mini_jax.memory import Space

HOST, DEVICE = "pinned_host", "device"
RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(16, 32)).astype("float32"), RNG.normal(size=(4, 32, 32)).astype("float32") / 6
OFFLOAD = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[], names_which_can_be_offloaded=["h"], offload_src=DEVICE, offload_dst=HOST
)
OFFLOAD_DOTS = jax.checkpoint_policies.offload_dot_with_no_batch_dims(DEVICE, HOST)


class Tools(NamedTuple):
    out: object
    back: object
    remat: object


MOVING = Tools(
    lambda x: jax.device_put(x, Space.Host),
    lambda x: jax.device_put(x, Space.Device),
    lambda f, policy=OFFLOAD: jax.checkpoint(f, policy=policy),
)
STAYING = Tools(lambda x: x, lambda x: x, lambda f, policy=None: f)


def layer(x, w):
    return jnp.sin(checkpoint_name(jnp.dot(x, w, precision="highest"), "h"))


def scanned(f, x, w, **options):
    return lax.scan(lambda x, w: (f(x, w), None), x, w, **options)[0]


def gradient(loss):
    return lambda t, w, x: jax.grad(lambda w: loss(t, w, x).sum())(w)


def repeated(x, w):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, scanned(layer, s[1], w)), (0, x))[1]


# The function, its arguments, the memory that each lies in, and that of the result.
CASES = {
    "out": (lambda t, x: t.out(x * 2), [X], [DEVICE], HOST),
    "in": (lambda t, x: t.back(x) * 2, [X], [HOST], DEVICE),
    "in and out": (lambda t, x: t.out(t.back(x) * 2), [X], [HOST], HOST),
    "there and back": (lambda t, x: jnp.cos(t.back(t.out(x * 2))), [X], [DEVICE], DEVICE),
    "only out": (lambda t, x: t.out(x), [X], [DEVICE], HOST),
    "only in": (lambda t, x: t.back(x), [X], [HOST], DEVICE),
    "passed through": (lambda t, x: x, [X], [HOST], HOST),
    "used where it lies": (lambda t, x, y: x * y + x.T.sum(), [X, X], [HOST, DEVICE], DEVICE),
    "used after leaving": (lambda t, x: t.out(x + 1) * 3, [X], [DEVICE], DEVICE),
    "a scalar": (lambda t, x: t.out(x + 1), [np.float32(2)], [HOST], HOST),
    "nothing": (lambda t, x: t.out(x + 1), [X[:0]], [HOST], DEVICE),
    "a constant": (lambda t: t.out(jnp.full((8, 8), 3.0)), [], [], HOST),
    "flags": (lambda t, x: t.out(~x), [X > 0], [HOST], HOST),
    "a slice": (lambda t, w: w[1:3] * 2, [W], [HOST], DEVICE),
    "a traced row": (lambda t, w, i: w[i] * 2, [W, np.int32(2)], [HOST, HOST], DEVICE),
    "an update": (lambda t, w: t.out(w.at[1].set(t.out(w[0] * 2))), [W], [HOST], HOST),
    "streamed weights": (
        lambda t, w, x: scanned(lambda x, w: layer(x, t.back(w)), x, w),
        [W, X],
        [HOST, DEVICE],
        DEVICE,
    ),
    "weights in a while": (lambda t, w, x: repeated(x, w), [W, X], [HOST, HOST], DEVICE),
    "streamed results": (lambda t, w: lax.map(lambda w: t.out(w * 2), w), [W], [HOST], HOST),
    "nested streams": (lambda t, w: lax.map(lambda w: lax.map(lambda r: t.out(r * 2), w), w), [W], [DEVICE], HOST),
    "a carry": (lambda t, w, x: scanned(lambda x, w: t.out(layer(x, w)), x, w), [W, X], [DEVICE, HOST], DEVICE),
    "branches": (lambda t, x: lax.cond(x[0, 0] > 0, t.out, jnp.sin, x), [X], [HOST], DEVICE),
    "branches that compute": (
        lambda t, x: lax.cond(x[0, 0] > 0, lambda x: t.out(x * 2), jnp.sin, x),
        [X],
        [HOST],
        DEVICE,
    ),
    "a gradient in a branch": (
        lambda t, w, x: lax.cond(x[0, 0] > 0, jax.grad(lambda w: scanned(t.remat(layer), x, w).sum()), jnp.sin, w),
        [W, X],
        [DEVICE] * 2,
        DEVICE,
    ),
    "policy in a branch": (
        gradient(lambda t, w, x: lax.cond(x[0, 0] > 0, t.remat(layer), jnp.dot, x, w[0])),
        [W, X],
        [DEVICE] * 2,
        DEVICE,
    ),
    "mapped": (lambda t, x: jax.vmap(lambda r: t.out(r * 2))(x), [X], [HOST], HOST),
    "gradient of weights": (gradient(lambda t, w, x: scanned(layer, x, w)), [W, X], [HOST, DEVICE], DEVICE),
    "policy": (gradient(lambda t, w, x: t.remat(layer)(t.remat(layer)(x, w[0]), w[1])), [W, X], [DEVICE] * 2, DEVICE),
    "policy in a scan": (gradient(lambda t, w, x: scanned(t.remat(layer), x, w)), [W, X], [DEVICE] * 2, DEVICE),
    "policy unrolled": (gradient(lambda t, w, x: scanned(t.remat(layer), x, w, unroll=2)), [W, X], [HOST] * 2, DEVICE),
    "policy around a scan": (
        gradient(lambda t, w, x: t.remat(lambda w: scanned(layer, x, w), OFFLOAD_DOTS)(w)),
        [W, X],
        [DEVICE] * 2,
        DEVICE,
    ),
    "policy in two scans": (
        gradient(lambda t, w, x: scanned(lambda x, w: scanned(t.remat(layer), x, w), x, w.reshape(2, 2, 32, 32))),
        [W, X],
        [DEVICE] * 2,
        DEVICE,
    ),
    "policy mapped": (
        gradient(lambda t, w, x: jax.vmap(lambda x: scanned(t.remat(layer), x, w))(x)),
        [W, X],
        [DEVICE] * 2,
        DEVICE,
    ),
}
