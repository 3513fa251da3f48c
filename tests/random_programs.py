"""Seeded random programs over the library, as Python source that runs on mini_jax and on JAX alike.

A step reads earlier results that are exact, so that XLA can fuse them. In place of one that is rounded it reads the
recorded value, since a comparison or a cast would turn a difference in rounding into any difference at all.
"""

import random
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
from support import TOLERANCE, edges

import mini_jax
from mini_jax._base import config
from mini_jax._core import dtypes


def each(template, names):
    return [template.replace("?", name) for name in names.split()]


def lines(text):
    return [line.strip() for line in text.replace(";", "\n").split("\n") if line.strip()]


# x and y broadcast together, y may be a Python scalar, and w has the type of x. i holds indices, some out of bounds.
# A is an axis of x, K a small integer, B a flag, T a dtype, S a slice.
EXACT = [
    *each("jnp.?(x)", "ravel transpose squeeze flip tril triu diag diagonal floor ceil trunc rint real imag conj"),
    *each("jnp.?(x)", "isnan isinf isfinite signbit invert logical_not negative bitwise_count nan_to_num atleast_2d"),
    *each("jnp.?(x, y)", "equal not_equal less greater_equal logical_and logical_xor bitwise_and bitwise_or"),
    *each("jnp.?(x, y)", "bitwise_xor left_shift right_shift copysign gcd lcm heaviside"),
    *each("jnp.?(x, axis=A, keepdims=B)", "any all argmax argmin count_nonzero nanargmax"),
    *each("jnp.?(x, axis=A, descending=B)", "sort argsort"),
    *each("jnp.?([x, w], axis=A)", "stack concatenate"),
    *each("jnp.pad(x, (abs(K), 1), '?')", "constant edge reflect wrap symmetric"),
    *each("jnp.take(x, i, A, mode='?')", "clip fill wrap"),
    *lines("""
        x[S]; x[..., S]; x[S, None, S]; x[i]; x[..., i]; x[i, S]; x[i, ..., i]; x[i[0]]; x.at[S].set(y)
        x.at[i[0]].set(y)
        x.at[i].get(mode='fill', fill_value=1); jnp.where(x > w, x, y); jnp.roll(x, K, A); jnp.roll(x, i[0], A)
        jnp.repeat(x, abs(K), A); jnp.tile(x, abs(K)); jnp.moveaxis(x, A, 0); jnp.rot90(x, K); jnp.tril(x, K)
        jnp.searchsorted(jnp.sort(x.ravel()), w, 'left' if B else 'right'); jnp.isin(x, w[S]); jnp.nonzero(x, size=3)[0]
        jnp.take_along_axis(x, jnp.argsort(w, A), A); jnp.unique(x, size=4); jnp.delete(x, K, A); jnp.insert(x, K, 1, A)
        lax.top_k(x, abs(K))[1]; lax.dynamic_slice_in_dim(x, i[0], 1, A)
        lax.dynamic_update_index_in_dim(x, w[0], i[0], 0)
        lax.pad(x, x.dtype.type(1), [(K, 1, abs(K))] * x.ndim); lax.clz(x); lax.shift_right_logical(x, w)
        lax.shift_right_arithmetic(x, w); lax.sort_key_val(x, w, A)[1]; jnp.lexsort([x, w], A); jnp.packbits(x, A)
        jnp.select([x > w, x < w], [x, w], y); jnp.full_like(x, K); jnp.compress(i > 0, x, A, size=2)
        jax.random.bits(jax.random.key(K), x.shape); jax.random.permutation(jax.random.key(K), jnp.atleast_1d(x), A, B)
        jax.random.randint(jax.random.key(K), x.shape, K, 9); lax.cond(i[0] > 0, lambda: x, lambda: w)
        lax.switch(i[0], [lambda: x, lambda: w, lambda: jnp.flip(x)])
    """),
]
ROUNDED = [
    *each("jnp.?(x)", "abs sign square sqrt cbrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan sinc"),
    *each("jnp.?(x)", "arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh angle deg2rad trace i0"),
    *each("jnp.?(x, y)", "add subtract multiply divide floor_divide remainder fmod power float_power maximum minimum"),
    *each("jnp.?(y, x)", "subtract divide floor_divide remainder power fmax fmin arctan2 hypot logaddexp logaddexp2"),
    *each("jnp.?(x, axis=A, keepdims=B)", "sum prod max min mean var std median ptp nansum nanmax nanmean nanvar"),
    *each("jnp.?(x)", "sum max min mean linalg.norm"),
    *each("jnp.?(x, axis=A)", "cumsum cumprod nancumsum diff trapezoid gradient fft.fft fft.rfft"),
    *each("lax.?(x, axis=A % x.ndim, reverse=B)", "cumsum cummax cummin cumlogsumexp"),
    *each("lax.?(x)", "rsqrt logistic erf erfc erf_inv lgamma digamma round"),
    *each("lax.?(x, w)", "div rem max nextafter"),
    *each("jax.nn.?(x)", "relu relu6 sigmoid softplus log_sigmoid gelu silu elu selu leaky_relu hard_tanh mish"),
    *each("jax.nn.?(x, axis=A)", "softmax log_softmax logsumexp"),
    *each("x.at[i].?(y)", "add multiply min max"),
    *each("x.at[S].?(y)", "add multiply divide max"),
    *lines("""
        x.astype(T); x.astype(T); x.astype(T); x ** K; jnp.ldexp(x, K); jnp.frexp(x)[1]; jnp.modf(x)[0]
        jnp.clip(x, y, 2)
        x @ w.T; x @ w.mT; jnp.dot(x, w.T); jnp.vdot(x, w); jnp.vecdot(x, w, axis=A); jnp.outer(x[S], i); jnp.kron(x, i)
        jnp.einsum('...i,...i->...', x, w); jnp.einsum('ij,ik->kj', x, w); jnp.sum(x, A, T); jnp.sum(x, A, where=w > 0)
        jnp.max(x, A, initial=1, where=w > 0); jnp.quantile(x, 0.25, A)
        jnp.convolve(x.ravel(), i, 'same' if B else 'full')
        jnp.polyval(i, x); jnp.bincount(i, length=3); jax.nn.one_hot(i, 3, dtype=T); jnp.linspace(x, w, 3, B)
        jax.ops.segment_sum(x, jnp.resize(i, len(x)), 3); jax.ops.segment_max(x, jnp.resize(i, len(x)), 3)
        lax.reduce_window(x, 0.0, lax.add, (2,) * x.ndim, (1,) * x.ndim, 'SAME'); lax.associative_scan(jnp.add, x, B, A)
        lax.reduce_window(x, -np.inf, lax.max, (2,) * x.ndim, (2,) * x.ndim, 'VALID'); lax.clamp(w, x, jnp.abs(w))
        lax.scan(lambda c, r: (jnp.maximum(c, r), c + r), w[0], x, reverse=B)[1]
        jax.random.normal(jax.random.key(K), x.shape)
        lax.fori_loop(0, i[0], lambda n, c: c + w, x); lax.conv(x[None, None], w[None, None, :2], (1,) * x.ndim, 'SAME')
    """),
]
TRANSFORMATIONS = {
    "plain": "{}",
    "vmap": "jax.vmap(lambda x: {}, -1)(jnp.stack([x, w], -1))",
    "jvp": "jax.jvp(lambda x: {}, (x,), (w,))[1]",
    "vjp": "pull(jax, lambda x: {}, x)",
}
DTYPES = "bool int8 uint8 int16 int32 int32 uint32 int64 float16 bfloat16 float64 complex64".split() + ["float32"] * 8
SHAPES = [(), (1,), (4,), (7,), (33,), (0,), (3, 3), (2, 5), (4, 1), (2, 0), (2, 3, 4), (3, 1, 2), (70, 64)]
REFUSALS = TypeError, ValueError, IndexError, NotImplementedError, ZeroDivisionError, OverflowError


def pull(jax, fun, x):
    y, pullback = jax.vjp(fun, x)
    return pullback((np.arange(y.size) % 3 + 1).reshape(y.shape).astype(y.dtype))[0]


class Step(NamedTuple):
    source: str
    operands: dict[str, Any]  # NumPy arrays and Python scalars.
    reads: int | None  # The earlier step whose result is x.
    result: Any  # mini_jax's on the host tier, or None if it refuses.

    def run(self, jax, **operands):
        names = {"jax": jax, "jnp": jax.numpy, "lax": jax.lax, "np": np, "pull": pull}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of narrowed dtypes and dropped imaginary parts.
            return eval(self.source, names | self.operands | operands)

    def used(self):
        return {name: x for name, x in self.operands.items() if re.search(rf"(?<![\w.]){name}\b", self.source)}

    def arrays(self, jax):
        return {name: jax.numpy.asarray(x) for name, x in self.used().items() if isinstance(x, np.ndarray)}

    def __str__(self):
        def show(x):
            return (
                f"{x.dtype}{list(x.shape)} {np.array2string(x.ravel(), 200, 3, threshold=12)}"
                if hasattr(x, "shape")
                else x
            )

        return self.source + "".join(f" | {name} = {show(x)}" for name, x in self.used().items())


def _values(rng, shape, dtype, awkward):
    dtype, draw = dtypes.canonicalize_dtype(dtype), np.random.default_rng(rng.getrandbits(32))
    kind = dtypes.kind(dtype)
    x = draw.integers(0 if kind in "bu" else -9, 2 if kind == "b" else 10, shape) / (4 if kind in "fc" else 1)
    if kind in "fc" and rng.random() < 0.5:
        x = draw.standard_normal(shape)
    x = np.asarray(x + 1j * draw.standard_normal(shape) if kind == "c" else x).astype(dtype)
    if awkward and kind != "c":
        x = np.where(draw.random(shape) < 3 / (x.size + 3), draw.choice(edges(dtype), shape), x).astype(dtype)
    return x


def _source(rng, template, ndim):
    def bound():
        return rng.choice(["", "", -5, -2, -1, 0, 1, 2, 9])

    fillers = {
        "A": lambda: rng.randrange(-ndim, ndim) if ndim else 0,
        "K": lambda: f"({rng.randint(-2, 3)})",
        "B": lambda: rng.random() < 0.5,
        "T": lambda: f"jnp.{rng.choice(DTYPES)}",
        "S": lambda: f"{bound()}:{bound()}:{rng.choice(['', '', -1, 2, -3])}",
    }
    return re.sub(r"(?<![\w.])[AKBTS]\b", lambda name: str(fillers[name[0]]()), template)


def _is_tame(x):
    """Whether a result may be used again: larger and smaller numbers make differences of sums ill-conditioned."""
    sizes = np.abs(x[np.isfinite(x) & (x != 0)].astype(np.complex128)) if x.dtype != dtypes.float0 else np.zeros(1)
    return x.size < 5000 and x.ndim < 5 and bool(((sizes > 1e-3) & (sizes < 100)).all())


def generate(seed, length):
    """Returns the steps of a program, `length` of which mini_jax accepts."""
    rng, steps, usable = random.Random(seed), [], []
    while sum(step.result is not None for step in steps) < length:
        template, how = rng.choice(EXACT + ROUNDED), rng.choice(["plain"] * 4 + list(TRANSFORMATIONS))
        smooth = how in ("jvp", "vjp")
        awkward = not smooth and rng.random() < 0.4
        if usable and not smooth and rng.random() < 0.4:
            reads, x = rng.choice(usable)
        else:
            reads, x = None, _values(rng, rng.choice(SHAPES), "float32" if smooth else rng.choice(DTYPES), awkward)
        shape = [rng.choice([size, size, 1]) for size in x.shape[rng.randint(0, x.ndim) :]]
        operands = {
            "x": x,
            "y": rng.choice([2, -1, 0.5, 0, True])
            if rng.random() < 0.3
            else _values(rng, shape, rng.choice([x.dtype, x.dtype, rng.choice(DTYPES)]), awkward),
            "w": _values(rng, x.shape, x.dtype, awkward),
            "i": np.array([rng.choice([0, 0, 1, 1, 2, -1, -2, 5, -9]) for _ in range(3)], "int32"),
        }
        step = Step(TRANSFORMATIONS[how].format(_source(rng, template, x.ndim)), operands, reads, None)
        try:
            with config.eager_on_host(True):
                step = step._replace(result=step.run(mini_jax, **step.arrays(mini_jax)))
        except REFUSALS:
            steps.append(step)
            continue
        if not isinstance(step.result, mini_jax.Array):  # A tangent of integers, or a list of gradients.
            continue
        if not step.result.weak_type and _is_tame(value := np.asarray(step.result)):
            is_exact = template in EXACT and not smooth
            usable.append((len(steps) if is_exact else None, value))
        steps.append(step)
    return steps


def run(jax, steps, wrap=lambda fun: fun):
    """Returns the result of each step, given as a dictionary by position."""

    def program(arrays):
        results = {}
        for position, step in steps.items():
            chained = {"x": results[step.reads]} if step.reads in results else {}
            results[position] = step.run(jax, **arrays[position] | chained)
        return results

    return wrap(program)({position: step.arrays(jax) for position, step in steps.items()})


def mismatches(step, other):
    """Returns where another result differs from the step's by more than rounding, which inputs' size scales."""
    got, want = np.asarray(step.result), np.asarray(other)
    if dtypes.kind(got.dtype) not in "fc":
        return got != want
    inputs = [x for x in step.used().values() if isinstance(x, np.ndarray)]
    tolerance = 4 * max(TOLERANCE.get(x.dtype.name, 0) for x in (got, *inputs))
    got, want = got.astype(np.complex128), want.astype(np.complex128)
    largest = np.abs(got[np.isfinite(got)]).max(initial=1)
    return ~np.isclose(got, want, tolerance, tolerance * min(largest, 100), equal_nan=True)


def differences(steps, results, excused=lambda step, other: False):
    """Returns a description of each step whose result is not that in `results`."""
    found = []
    diverged = set()
    for position, other in sorted(results.items()):
        step = steps[position]
        if step.reads in diverged:  # It had another operand.
            diverged.add(position)
            continue
        types = [(x.shape, x.dtype, x.weak_type and x.dtype != bool) for x in (step.result, other)]
        if types[0] == types[1] and not mismatches(step, other).any():
            continue
        diverged.add(position)
        if np.all(excuse := excused(step, other)):
            continue
        if types[0] != types[1]:
            found.append(f"{step}: {types[0]} against {types[1]}")
        elif np.any(wrong := mismatches(step, other) & ~np.asarray(excuse)):
            at, values = np.argwhere(wrong)[0], [np.asarray(x)[wrong][:4] for x in (step.result, other)]
            found.append(f"{step}: at {at}, {values[0]} against {values[1]}")
    return found
