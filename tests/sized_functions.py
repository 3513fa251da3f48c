"""Functions of a matrix with any number of rows and three columns, which padding must not change."""

import numpy as np

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax, nn, random

W = np.linspace(-1, 1, 9, dtype=np.float32).reshape(3, 3)
TABLE = np.linspace(0, 1, 1200, dtype=np.float32).reshape(400, 3)


def rows(x):
    return x.shape[0]


def convolved(x, stride=1, padding="SAME", **options):
    kernel = jnp.stack([W, W.T, -W])
    numbers = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x[None], kernel, (stride,), padding, dimension_numbers=numbers, **options)[0]


def pooled(x, start, operation, stride=2, padding="SAME"):
    return lax.reduce_window(x, start, operation, (3, 1), (stride, 1), padding)


def recurrence(x, reverse=False):
    return lax.scan(lambda h, row: (jnp.tanh(h @ W + row),) * 2, jnp.ones(3), x, reverse=reverse)


def halved(x):
    return lax.while_loop(lambda y: jnp.abs(y).sum() > 1, lambda y: y / 2, x)


@jax.custom_vjp
def centred_backwards(x):
    return x


centred_backwards.defvjp(lambda x: (x, x), lambda x, g: (g - (g * x).mean(0),))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda xs, ts: (rounded(*xs), ts[0] / rows(xs[0])))

# Each keeps three columns, so they can be chained.
STEPS = {
    "log": lambda x: jnp.log(jnp.abs(x) + 0.5),
    "reciprocal": lambda x: x.sum() / (1 + x * x),
    "relu": nn.relu,
    "centred": lambda x: x - x.mean(0),
    "softmax": lambda x: nn.softmax(x, 0),
    "log softmax": lambda x: nn.log_softmax(x, (0, 1)),
    "norm": lambda x: x / (1 + jnp.linalg.norm(x, axis=0)),
    "count": lambda x: x / rows(x) + jnp.arange(rows(x))[:, None] % 3,
    "product": lambda x: x @ W,
    "gram": lambda x: jnp.tanh(x @ (x.T @ x) / 9),
    "causal": lambda x: nn.softmax(jnp.where(jnp.tri(rows(x), dtype=bool), x @ x.T, -jnp.inf)) @ x,
    "attention": lambda x: nn.dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0],
    "reversed": lambda x: x[::-1],
    "rolled": lambda x: jnp.roll(x, 2, 0),
    "joined": lambda x: jnp.concatenate([x, W, -x]),
    "tiled": lambda x: jnp.tile(x, (2, 1)),
    "repeated": lambda x: jnp.repeat(x, 2, 0),
    "padded": lambda x: jnp.pad(x, ((2, 1), (0, 0)), constant_values=1),
    "dilated": lambda x: lax.pad(x, 2.0, [(1, 0, 1), (0, 0, 0)]),
    "strided": lambda x: x[::2],
    "tail": lambda x: x[-3:],
    "head": lambda x: x[:5],
    "halves": lambda x: x[rows(x) // 2 :],
    "reshaped": lambda x: x.T.reshape(-1, 3),
    "sorted": lambda x: jnp.sort(x, 0),
    "by key": lambda x: x[jnp.argsort(jnp.round(x[:, 0]), descending=True)],
    "running sum": lambda x: jnp.cumsum(x, 0),
    "running sum backwards": lambda x: lax.cumsum(x, 0, reverse=True),
    "running max": lambda x: lax.cummax(x, 0),
    "running product": lambda x: jnp.cumprod(jnp.tanh(x), 0),
    "associative scan": lambda x: lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (jnp.cos(x), x))[
        1
    ],
    "shuffled": lambda x: random.permutation(random.key(5), x),
    "from a table": lambda x: x + jnp.asarray(TABLE)[: rows(x)],
    "taken": lambda x: x[jnp.array([0, -1, 2, 50])],
    "taken or filled": lambda x: x.at[jnp.array([0, -1, 6, 50])].get(mode="fill", fill_value=2),
    "set": lambda x: x.at[0].set(1).at[-1, 1].set(2),
    "set a slice": lambda x: x.at[1:].set(x[:-1]),
    "set with a stride": lambda x: x.at[::2].multiply(3),
    "added": lambda x: x.at[jnp.array([0, 0, 5, 30])].add(1),
    "segments": lambda x: jax.ops.segment_sum(x, jnp.arange(rows(x)) % 4, 4),
    "segment maxima": lambda x: jnp.zeros((2, 3)).at[jnp.arange(rows(x)) % 3].max(x, mode="clip"),
    "windows set": lambda x: x.T.at[jnp.array([2, 0]), 1:].set(x[1:, 0]).T,
    "convolved": convolved,
    "convolved with a stride": lambda x: convolved(x, 2),
    "convolved with dilations": lambda x: convolved(x, padding=[(2, 3)], lhs_dilation=(2,), rhs_dilation=(2,)),
    "summed windows": lambda x: pooled(x, 0.0, lax.add),
    "largest of windows": lambda x: pooled(x, -jnp.inf, lax.max),
    "largest of sliding windows": lambda x: pooled(x, -jnp.inf, lax.max, 1),
    "noise": lambda x: x + random.normal(random.key(0), x.shape),
    "noise by columns": lambda x: x * random.bernoulli(random.key(1), 0.5, (3, rows(x))).T,
    "a key for each row": lambda x: x + jax.vmap(random.uniform)(random.split(random.key(2), rows(x)))[:, None],
    "scan": lambda x: recurrence(x)[1],
    "scan backwards": lambda x: recurrence(x, True)[1],
    "scan over columns": lambda x: lax.scan(lambda h, column: (h + column.mean(), h * column), x[:, 0], x.T)[1].T,
    "while": halved,
    "while for each row": jax.vmap(halved),
    "cond": lambda x: lax.cond(x.sum() > 0, lambda: x[::-1], lambda: x - x.mean()),
    "inner jit": jax.jit(lambda x: x * x.sum(0)),
    "checkpoint": jax.checkpoint(lambda x: jnp.sin(x) / rows(x)),
    "custom vjp": centred_backwards,
    "custom jvp": rounded,
    "masked": lambda x: jnp.concatenate([W[:1], x[x[:, 1] > 0]]),
}

OTHERS = {
    "extremes": lambda x: (x.max(0), x.min(), x.argmax(0), x.argmin(), (x > 0).all(0), (x > 2).any()),
    "moments": lambda x: (x.var(0), x.std(), jnp.prod(1 + x / 9, 0), nn.logsumexp(x), jnp.nanmean(x)),
    "integers": lambda x: [f((x * 9).astype(int)) for f in (jnp.max, jnp.sum, jnp.cumsum, jnp.argsort)],
    "halves of precision": lambda x: (x.astype(jnp.bfloat16).max(0), jnp.sort(x.astype(jnp.float16), 0)),
    "complex": lambda x: (jnp.sort(x[:, 0] + 1j * x[:, 1]), (x * 1j).sum(), jnp.fft.fft(x)),
    "quantiles": lambda x: (jnp.median(x, 0), jnp.quantile(x, 0.3)),
    "search": lambda x: jnp.searchsorted(jnp.sort(x[:, 0]), jnp.array([-9, 0, 9, jnp.nan]), "right"),
    "top": lambda x: lax.top_k(jnp.concatenate([x[:, 0], W[0]]), 3),
    "differences": lambda x: (jnp.diff(x, axis=0), jnp.trapezoid(x, axis=0)),
    "outer": lambda x: (jnp.outer(x, x[:, 0]).ravel(), jnp.eye(rows(x)), jnp.diag(x[:, 0]), jnp.trace(x @ x.T)),
    "last state": lambda x: recurrence(x)[0],
    "counted loop": lambda x: lax.fori_loop(0, rows(x), lambda i, total: total / 2 + x[i], jnp.zeros(3)),
    "window": lambda x: lax.dynamic_slice_in_dim(jnp.concatenate([x, W]), x[:, 0].argmax() + 2, 3),
    "update": lambda x: lax.dynamic_update_slice(jnp.concatenate([W, x]), x, (jnp.int32(7), 0)),
    "stacks of matrices": lambda x: jnp.linalg.solve(x[:, :, None] * x[:, None] + jnp.eye(3), x[..., None]),
    "own fold": lambda x: lax.reduce(lax.stop_gradient(x), 0.0, lambda a, b: a + b + 0 * a, [0]),
    "draws": lambda x: (random.categorical(random.key(3), x, 0), random.randint(random.key(4), (5,), 0, rows(x))),
    "counts": lambda x: (jnp.bincount((x[:, 0] > 0).astype(int), length=2), jnp.histogram(x, 4, (-2, 2))[0]),
    "selections": lambda x: (jnp.unique_all(jnp.round(x)), jnp.argwhere(x > 0), x[x < 0]),
    "line": lambda x: jnp.linspace(0, 1, rows(x)) * x[:, 0],
    "callback": lambda x: jax.pure_callback(lambda y: y - y.mean(), x, lax.stop_gradient(x)),
    "convolved with itself": lambda x: jnp.convolve(jnp.concatenate([x[:, 0], x[:, 1]]), x[:, 2]),
}


def with_gradient(function):
    def loss(x):
        parts = [y for y in jax.tree.leaves(function(x)) if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum([jnp.sin(y.astype(x.dtype) + 1).sum() for y in parts], x.sum())

    return jax.value_and_grad(loss)
