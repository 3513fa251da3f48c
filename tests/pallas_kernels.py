"""Kernels that use each thing that the Triton emitter can write.

Each entry of `KERNELS` takes a `pallas_call` and returns a function and its arguments. Tests give it one with
`interpret=True` to get the expected results.
"""

import functools

import numpy as np
from support import data, edges

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.experimental import pallas as pl
from mini_jax.experimental.pallas import tpu, triton

KERNELS = {}
PROMISE = triton.CompilerParams(num_warps=4, num_stages=2)


def case(build):
    KERNELS[build.__name__] = build
    return build


def cases(**variants):
    """Adds a kernel for each tuple of further arguments."""

    def add(build):
        for name, more in variants.items():
            KERNELS[f"{build.__name__}-{name}"] = lambda call, more=more: build(call, *more)

    return add


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def rows(height, width):
    return pl.BlockSpec((height, width), lambda i: (i, 0))


def whole(call, fun, *args):
    """One step that applies a function to whole arrays."""

    def kernel(inputs, outputs):
        for ref, value in zip(outputs, fun(*[ref[...] for ref in inputs]), strict=True):
            ref[...] = value

    out = [like(*x.shape, dtype=x.dtype) for x in jax.eval_shape(fun, *args)]
    return lambda *xs: call(kernel, (out,))(xs), *args


def copy(x, out):
    out[...] = x[...]


def small_integers(*shape, dtype="float32", seed=0):
    """Numbers whose products and sums are exact in every precision."""
    return data(*shape, dtype="int32", low=-3, high=4, seed=seed).astype(dtype)


# Blocks and index maps.


@cases(
    even=((32, 16), (8, 16), (4,), lambda i: (i, 0)),
    ragged=((30, 21), (8, 16), (4, 2), lambda i, j: (i, j)),
    odd_sizes=((30, 21), (5, 7), (6, 3), lambda i, j: (i, j)),
    odd_and_ragged=((13, 20), (3, 6), (5, 4), lambda i, j: (i, j)),
    squeezed=((3, 4, 8), (None, 4, 8), (3,), lambda i: (i, 0, 0)),
    scalars=((3, 2), (None, None), (3, 2), lambda i, j: (i, j)),
    flattened=((16, 24), (8, 8), (6,), lambda i: (i // 3, i % 3)),
    backwards=((32,), (8,), (4,), lambda i: -1 - i),
    four_axes=((2, 3, 2, 8), (1, None, 1, 4), (2, 3, 2, 2), lambda *ids: ids),
    half_written=((32,), (8,), (2,), lambda i: 2 * i),
    larger_than_array=((5,), (8,), (1,), lambda i: i),
)
def blocks(call, shape, block, grid, index_map):
    def kernel(x, out):
        out[...] = 2 * x[...] + pl.program_id(0)

    spec = pl.BlockSpec(block, index_map)
    return call(kernel, like(*shape), grid=grid, in_specs=[spec], out_specs=spec), data(*shape)


@cases(
    out_of_range=(pl.BlockSpec((4,), lambda i: 3 * i - 7),),
    elements=(pl.BlockSpec((pl.Element(4),), lambda i: 5 * i - 2),),
    halo=(pl.BlockSpec((pl.Element(4, (2, 1)),), lambda i: 3 * i),),
    table=(pl.BlockSpec((4,), lambda i: jnp.array([2, 0, 1, 3, 3, 9])[i]),),
)
def input_blocks(call, spec):
    return call(copy, like(24), grid=6, in_specs=[spec], out_specs=pl.BlockSpec((4,), lambda i: i)), data(14)


@cases(**{name: (name,) for name in "bool int8 uint8 int16 uint32 float16 bfloat16".split()})
def beyond_the_edge(call, dtype):
    spec = pl.BlockSpec((8,), lambda i: i)
    return call(copy, like(32, dtype=dtype), grid=3, in_specs=[spec], out_specs=spec), data(19, dtype=dtype)


@case
def overhang_is_read_back(call):
    def kernel(x, out):
        out[...] = jnp.nan_to_num(x[...], nan=1.0)
        out[...] = out[...] + out[...].sum()

    spec = pl.BlockSpec((8,), lambda i: i)
    return call(kernel, like(13), grid=2, in_specs=[spec], out_specs=spec), data(13)


@case
def prefetched_scalars(call):
    spec = tpu.PrefetchScalarGridSpec(
        1, 4, [pl.BlockSpec((2, 8), lambda i, order: (order[i], 0))], pl.BlockSpec((2, 8), lambda i, _: (i, 0))
    )
    return call(lambda _, x, out: copy(x, out), like(8, 8), grid_spec=spec), np.int32([3, -1, 0, 7]), data(10, 8)


@case
def closed_over_arrays(call):
    def fun(x, scale):
        def kernel(x, out):
            out[...] = x[...] * scale + np.arange(8, dtype=np.float32) + jax.jit(lambda: jnp.array([[1.0], [5.0]]))()

        return call(kernel, x, grid=2, in_specs=[rows(2, 8)], out_specs=rows(2, 8))(x)

    return fun, data(4, 8), data(8)


@cases(one=(0, None), two=((0, 1), 0))
def batched(call, inner, outer):
    def kernel(x, y, out):
        out[...] = x[...] - y[...] * pl.program_id(0)

    fun = call(kernel, like(7, 4), grid=4, in_specs=[rows(2, 4)] * 2, out_specs=rows(2, 4))
    if outer is None:
        return jax.vmap(fun, (inner, None)), data(3, 7, 4), data(7, 4)
    return jax.vmap(jax.vmap(fun, inner), (outer, None)), data(2, 3, 7, 4), data(7, 3, 4)


@cases(read_first=(False,), read_later=(True,))
def aliased(call, later):
    def kernel(x, out):
        out[:, :64] = x[:, 64:] + 1
        if later:
            out[:, 64:] += x[:, :64]

    fun = call(
        kernel, like(16, 128), grid=3, in_specs=[rows(4, 128)], out_specs=rows(4, 128), input_output_aliases={0: 0}
    )
    return lambda x: (fun(x), x), data(16, 128)


@case
def written_input_and_scratch(call):
    def kernel(x, out, scratch):
        x[...] += 1
        scratch[pl.program_id(0)] = x[...].T
        out[...] = scratch[pl.program_id(0)] * x[...]

    fun = call(
        kernel, like(64, 32), grid=2, in_specs=[rows(32, 32)], out_specs=rows(32, 32), scratch_shapes=[like(2, 32, 32)]
    )
    return lambda x: (fun(x), x), data(64, 32)


# Indices and masks.

INDICES = {
    "window": lambda i: (pl.ds(5 * i - 7, 3), slice(1, 6)),
    "strided": lambda i: (4 * i - 5, pl.ds(i, 3, 2)),
    "reversed": lambda i: (slice(None, None, -2), None, i),
    "picked": lambda i: (jnp.array([0, 7, -2, 11]) + i, pl.ds(2 * i, 4)),
    "pairs": lambda i: (jnp.arange(3)[:, None] * 4 - i, jnp.arange(5)[None] + 2 * i),
    "second_axis": lambda i: (pl.ds(i, 2), None, (jnp.arange(3) * 3 + i).astype("uint8")),
}


@cases(**{name + "_masked" * masked: (index, masked) for name, index in INDICES.items() for masked in (False, True)})
def indexed(call, index, masked):
    shape = jax.eval_shape(lambda i: jax.new_ref(jnp.zeros((10, 8)))[index(i)], 0).shape
    mask = data(*shape, dtype="bool") if masked else None

    def kernel(x, read, written):
        at = index(pl.program_id(0))
        read[...] = pl.load(x, at, mask=mask, other=-5.0 if masked else None)
        pl.store(written, at, read[...] * 2, mask=mask)

    specs = [pl.BlockSpec((None, *own), lambda i, own=own: (i, *[0] * len(own))) for own in (shape, (10, 8))]
    return call(kernel, [like(4, *shape), like(4, 10, 8)], grid=4, out_specs=specs), data(10, 8)


@case
def chained_views(call):
    def kernel(x, out):
        i = pl.program_id(0)
        out.at[i].reshape(3, 4)[...] = (
            x.at[pl.ds(i, 4)].transpose((1, 0)).at[1:4][...] + x.reshape(5, 6)[2:, pl.ds(i, 4)]
        )

    return call(kernel, like(3, 12), grid=3), data(6, 5)


@case
def masked_tail(call):
    def kernel(x, out):
        at = pl.program_id(0) * 128 + jnp.arange(128)
        triton.store(out.at[at], triton.load(x.at[at], mask=at < 300) + 1, mask=at < 300)

    return call(kernel, like(300), grid=3), data(300)


@case
def swapped(call):
    def kernel(x, held, out):
        held[...] = x[...]
        out[...] = pl.swap(held, ..., -x[...], mask=x[...] > 0)

    return call(kernel, [like(4, 64)] * 2, grid=2, in_specs=[rows(2, 64)], out_specs=[rows(2, 64)] * 2), data(4, 64)


# Elementwise functions.


def pairs(dtype):
    return [x.reshape(-1) for x in np.meshgrid(edges(dtype), edges(dtype))]


@cases(**{name: (name,) for name in "int8 uint8 int16 int32 uint32".split()})
def integers(call, dtype):
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, jnp.floor_divide, jnp.mod, lax.max, lax.min, lax.lt, lax.ge]
    binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, lax.bitwise_xor, lax.bitwise_and]
    unary = [jnp.negative, jnp.abs, jnp.sign, jnp.invert, lax.population_count, lax.clz, lambda x: x**3]
    return whole(call, lambda x, y: [f(x, y) for f in binary] + [f(x) for f in unary], *pairs(dtype))


@case
def booleans(call):
    binary = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.max, lax.min, lax.lt, lax.ge, lax.eq]
    return whole(call, lambda x, y: [f(x, y) for f in binary] + [~x], *pairs("bool"))


@cases(**{name: (name,) for name in "float32 float16 bfloat16".split()})
def float_edges(call, dtype):
    binary = [lax.add, lax.sub, lax.max, lax.min, lax.lt, lax.le, lax.eq, lax.ne, lax.gt, jnp.copysign]
    unary = [lax.neg, lax.abs, lax.sign, lax.floor, lax.ceil, lax.round, jnp.rint, jnp.isfinite, jnp.isnan, jnp.signbit]
    return whole(call, lambda x, y: [f(x, y) for f in binary] + [f(x) for f in unary], *pairs(dtype))


@cases(**{name: (name,) for name in "float32 bfloat16".split()})
def functions(call, dtype):
    names = (
        "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh"
    )
    unary = [getattr(jnp, name) for name in names.split()] + [
        lax.rsqrt,
        lax.erf,
        lax.erfc,
        lax.erf_inv,
        lax.lgamma,
        jnp.reciprocal,
    ]
    unary += [jax.nn.sigmoid, jax.nn.gelu, jax.nn.relu, jax.nn.softplus, jax.nn.silu, lambda x: jnp.arccosh(x + 1)]
    binary = [lax.div, lax.rem, lax.pow, lax.atan2, jnp.hypot, jnp.logaddexp]
    args = [data(40, dtype=dtype, low=0.1, high=0.9, seed=seed) for seed in range(2)]
    return whole(call, lambda x, y: [f(x, y) for f in binary] + [f(x) for f in unary], *args)


USUAL = "bool int8 uint8 int16 int32 uint32 float16 bfloat16 float32".split()


@cases(**{name: (name,) for name in USUAL})
def conversions(call, dtype):
    return whole(call, lambda x: [x.astype(other) for other in USUAL], edges(dtype))


@case
def choices_and_bits(call):
    def fun(x, which):
        return lax.select_n(which, x, -x, 2 * x), jnp.clip(x, -0.5, 0.25), x.view("int32"), lax.nextafter(x, 2 * x)

    return whole(call, fun, data(12), np.arange(12, dtype=np.int32) % 3)


# Shapes, reductions and products.


@cases(powers=((4, 8),), others=((3, 6),), unit=((1, 5),))
def rearranged(call, shape):
    def fun(x, i):
        moved = [x.T, x[::-1], x[:, 1:4], x[0], x[-1, 2], x[:, ::2], x[:, i], jnp.roll(x, 2, 1), x[:, None] + x[None]]
        joined = [jnp.concatenate([x, 2 * x[:, :3]], 1), jnp.stack([x, -x], 1), jnp.pad(x, ((1, 0), (2, 1)))]
        placed = [lax.pad(x, 9.0, [(0, 0, 1), (-1, 2, 0)]), lax.dynamic_update_slice(x, x[:1, :2] + 1, (i, i))]
        return [*moved, *joined, *placed, (x > 0)[:, 1:], jnp.tril(x)]

    return whole(call, fun, data(*shape), np.int32(3))


@case
def reshaped(call):
    shapes = [-1, (3, 2, 4), (6, 4), (1, 3, 1, 8), (4, 6), (2, 4, 3)]
    return whole(call, lambda x: [x.reshape(shape) for shape in shapes] + [x.T.reshape(2, 12)], data(3, 8))


@cases(
    powers=((4, 64), "float32"), others=((5, 37), "float32"), narrow=((3, 200), "bfloat16"), ints=((6, 9), "int32"),
    bytes=((4, 7), "uint8"),
)  # fmt: skip
def reductions(call, shape, dtype):
    def fun(x):
        folds = [jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin]
        running = [lax.cumsum(x, 1), lax.cumsum(x, 0, reverse=True), lax.cummax(x, 1), lax.cummin(x, 1, reverse=True)]
        tests = [jnp.any(x > 2, 0), jnp.all(x > -3, 1), x.max(), x.sum(), jnp.prod(x, 0), lax.cumprod(x, 0)]
        return [f(x, axis) for f in folds for axis in (0, 1)] + running + tests

    return whole(call, fun, small_integers(*shape, dtype=dtype))


@case
def reductions_with_nan(call):
    x = data(4, 6)
    x[1, 2] = x[1, 4] = x[3, 0] = np.nan
    x[2] = -np.inf
    return whole(call, lambda x: [f(x, 1) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin, lax.cummax)], x)


@case
def library_reductions(call):
    def fun(x):
        return jax.nn.softmax(x), jax.nn.log_softmax(x), jax.nn.logsumexp(x, 1), x.var(1), lax.cumlogsumexp(x, 1)

    return whole(call, fun, data(3, 50))


@cases(
    float32=("mk,kn->mn", (64, 32), (32, 16), "float32"),
    bfloat16=("mk,nk->mn", (64, 64), (32, 64), "bfloat16"),
    float16=("km,kn->mn", (32, 16), (32, 32), "float16"),
    int8=("mk,kn->mn", (32, 64), (64, 32), "int8"),
    int32=("mk,kn->mn", (8, 5), (5, 16), "int32"),
    odd_sizes=("mk,kn->mn", (20, 40), (40, 24), "bfloat16"),
    small=("mk,kn->mn", (4, 3), (3, 8), "float32"),
    thin=("mk,kn->mn", (4, 64), (64, 32), "bfloat16"),
    vector=("mk,k->m", (16, 20), (20,), "float32"),
    inner=("k,k->", (20,), (20,), "float32"),
    outer=("m,n->mn", (4,), (6,), "float32"),
    batch=("bmk,bkn->bmn", (2, 16, 16), (2, 16, 32), "float16"),
    two_free=("abk,kn->abn", (3, 8, 16), (16, 16), "float32"),
)
def product(call, formula, left, right, dtype):
    fun = functools.partial(jnp.einsum, formula, preferred_element_type="int32" if "int" in dtype else "float32")
    return whole(
        call, lambda x, y: [fun(x, y)], small_integers(*left, dtype=dtype), small_integers(*right, dtype=dtype, seed=1)
    )


@case
def exact_product(call):
    return whole(call, lambda x, y: [pl.dot(x, y, precision="highest")], data(32, 64), data(64, 32))


# Loops and branches.


@case
def loops(call):
    def kernel(x, out):
        i = pl.program_id(0)
        total = lax.fori_loop(0, 3, lambda k, total: total + k * x[k], jnp.zeros(8))
        total = lax.fori_loop(2, i, lambda k, total: total * 0.5 + x[k], total)
        count, total = lax.while_loop(lambda c: abs(c[1]).max() < 20, lambda c: (c[0] + 1, c[1] * 2), (i, total))
        last, partial = lax.scan(lambda c, row: (c + row, c * row), total, x[...], reverse=True)
        out[...] = partial + last + count

    return call(kernel, like(25, 8), grid=5, out_specs=rows(5, 8)), data(5, 8)


@case
def stores_in_a_loop(call):
    def kernel(x, out):
        out[0] = x[0]

        @pl.loop(1, 6)
        def _(k):
            out[k] = out[k - 1, ::-1] + x[k]

    return call(kernel, like(12, 256), grid=2, in_specs=[rows(6, 256)], out_specs=rows(6, 256)), data(12, 256)


@case
def branches(call):
    def kernel(x, out, first):
        i = pl.program_id(0)
        out[...] = lax.switch(i - 1, [lambda: x[...], lambda: -x[...], lambda: x[...] ** 2])
        pl.when(x[0, 0] > 0)(lambda: out.set(out[...] + 1))
        pl.when(i == 2)(lambda: first.set(x[...]))

    specs = [rows(2, 4), pl.BlockSpec((2, 4), lambda i: (0, 0))]
    return call(kernel, [like(10, 4), like(2, 4)], grid=5, in_specs=[rows(2, 4)], out_specs=specs), data(10, 4)


@case
def scoped_memory(call):
    def kernel(x, out):
        def body(total):
            total[...] = x[...]
            pl.loop(0, 3)(lambda k: total.set(total[...] * 2 + k))
            return total[...]

        out[...] = pl.run_scoped(body, tpu.VMEM((2, 4), "float32"))

    return call(kernel, like(4, 4), grid=2, in_specs=[rows(2, 4)], out_specs=rows(2, 4)), data(4, 4)


# Atomic operations.


@cases(
    **{f"{op}_{dtype}": (op, dtype) for op in ("add", "max", "min") for dtype in ("int32", "uint32", "float32")},
    **{op: (op, "int32") for op in ("and", "or", "xor")},
)
def atomic(call, op, dtype):
    def kernel(at, values, _, out):
        getattr(triton, f"atomic_{op}")(out, at[...], values[...], mask=at[...] != 3)

    spec, values, start = (
        pl.BlockSpec((12,), lambda i: i),
        small_integers(36, dtype=dtype),
        small_integers(16, dtype=dtype),
    )
    if dtype == "float32":
        values[5], start[7], start[8] = np.nan, np.nan, -np.nan
    fun = call(kernel, start, grid=3, in_specs=[spec, spec, pl.no_block_spec], input_output_aliases={2: 0})
    return fun, data(36, dtype="int32", low=-2, high=19), values, start


@cases(**{name: (name,) for name in ("int32", "float32", "bfloat16")})
def atomic_results(call, dtype):
    def kernel(x, _, held, out):
        total = triton.atomic_add(held, ..., x[...]) + triton.atomic_max(held, ..., -x[...], mask=x[...] != 1)
        out[...] = total + triton.atomic_xchg(held, ..., 2 * x[...])

    x, spec = small_integers(4, 6, dtype=dtype), rows(2, 6)
    return (
        call(kernel, [x, x], grid=2, in_specs=[spec] * 2, out_specs=[spec] * 2, input_output_aliases={1: 0}),
        x,
        x[::-1],
    )


@case
def sum_of_blocks(call):
    def kernel(x, _, total):
        total.addupdate(x[...].sum())

    fun = call(kernel, like(), grid=8, in_specs=[rows(2, 8), pl.no_block_spec], input_output_aliases={1: 0})
    return jax.vmap(fun, (0, None)), small_integers(3, 16, 8), np.float32(1)


@cases(float16=("float16",), bfloat16=("bfloat16",))
def narrow_sums(call, dtype):
    def kernel(x, _, total):
        triton.atomic_add(total, ..., x[...], mask=x[...] != 2)

    x, specs = small_integers(15, 38, dtype=dtype), [rows(3, 38), pl.no_block_spec]
    return call(kernel, x[:3], grid=5, in_specs=specs, input_output_aliases={1: 0}), x, x[:3]


@case
def spin_lock(call):
    def kernel(x, _, __, lock, total):
        lax.while_loop(lambda _: triton.atomic_cas(lock, 0, 1) == 1, lambda _: 0, 0)
        total[...] += x[...]
        triton.atomic_xchg(lock, (), 0)

    specs, out = (
        [pl.BlockSpec((None, 256), lambda i: (i, 0)), pl.no_block_spec, pl.no_block_spec],
        [like(dtype="int32"), like(256)],
    )
    fun = call(kernel, out, grid=20, in_specs=specs, input_output_aliases={1: 0, 2: 1}, compiler_params=PROMISE)
    return fun, small_integers(20, 256), np.int32(0), np.zeros(256, np.float32)


@case
def promised_permutation(call):
    def kernel(order, x, out):
        out[order[pl.program_id(0)]] = x[pl.program_id(0)]

    return call(kernel, like(5, 8), grid=4, compiler_params=PROMISE), np.int32([3, 0, 4, 1]), data(4, 8)


# Kernels as people write them.


@case
def softmax(call):
    def kernel(x, out):
        at, inside = (pl.program_id(0), pl.ds(0, 128)), jnp.arange(128) < 100
        row = triton.load(x.at[at], mask=inside, other=-jnp.inf)
        terms = jnp.exp(row - row.max())
        triton.store(out.at[at], terms / terms.sum(), mask=inside)

    return call(kernel, like(6, 100), grid=6), data(6, 100)


@case
def layer_norm(call):
    def kernel(x, scale, out, mean):
        def columns(k):
            at = k * 64 + jnp.arange(64)
            return at, at < 150

        def total(fun):
            def add(k, sums):
                at, inside = columns(k)
                return sums + jnp.where(inside, fun(triton.load(x.at[at], mask=inside, other=0.0)), 0)

            return lax.fori_loop(0, 3, add, jnp.zeros(64)).sum()

        mean[...] = centre = total(lambda part: part) / 150
        spread = lax.rsqrt(total(lambda part: (part - centre) ** 2) / 150 + 1e-5)

        @pl.loop(0, 3)
        def _(k):
            at, inside = columns(k)
            part, factor = (triton.load(ref.at[at], mask=inside) for ref in (x, scale))
            triton.store(out.at[at], (part - centre) * spread * factor, mask=inside)

    return jax.vmap(call(kernel, [like(150), like()]), (0, None)), data(4, 150), data(150)


@cases(bfloat16=("bfloat16", 128, 128, 64), ragged=("float32", 50, 64, 40))
def matmul(call, dtype, m, k, n):
    def kernel(x, y, out):
        def add(i, total):
            return total + pl.dot(x[:, pl.ds(32 * i, 32)], y[pl.ds(32 * i, 32), :])

        out[...] = jax.nn.relu(lax.fori_loop(0, k // 32, add, jnp.zeros(out.shape))).astype(dtype)

    specs = [pl.BlockSpec((64, k), lambda i, j: (i, 0)), pl.BlockSpec((k, 32), lambda i, j: (0, j))]
    grid, tile = (pl.cdiv(m, 64), pl.cdiv(n, 32)), pl.BlockSpec((64, 32), lambda i, j: (i, j))
    fun = call(kernel, like(m, n, dtype=dtype), grid=grid, in_specs=specs, out_specs=tile)
    return fun, small_integers(m, k, dtype=dtype), small_integers(k, n, dtype=dtype)


def flash_attention(call, length, width, block, precision):
    """Causal attention of one head, with kernels for its gradient."""
    dot, steps = functools.partial(pl.dot, precision=precision), length // block
    part, entries, every = rows(block, width), pl.BlockSpec((block,), lambda i: i), pl.no_block_spec

    def scores(q, k, i, j):
        visible = i * block + jnp.arange(block)[:, None] >= j * block + jnp.arange(block)
        return jnp.where(visible, dot(q, k, trans_b=True) * width**-0.5, -1e30)

    def attend(q, k, v, out, log_total):
        def visit(j, state):
            total, peak, weight = state
            logits = scores(q[...], k[pl.ds(j * block, block)], pl.program_id(0), j)
            higher = jnp.maximum(peak, logits.max(1))
            terms, shrink = jnp.exp(logits - higher[:, None]), jnp.exp(peak - higher)
            share = dot(terms.astype(v.dtype), v[pl.ds(j * block, block)])
            return total * shrink[:, None] + share, higher, weight * shrink + terms.sum(1)

        start = jnp.zeros((block, width)), jnp.full(block, -1e30), jnp.zeros(block)
        total, peak, weight = lax.fori_loop(0, pl.program_id(0) + 1, visit, start)
        out[...], log_total[...] = (total / weight[:, None]).astype(out.dtype), peak + jnp.log(weight)

    def gradients(q, k, v, d_out, log_total, expected, dq, dk, dv):
        def recompute(i, j):
            queries, keys = pl.ds(i * block, block), pl.ds(j * block, block)
            weights = jnp.exp(scores(q[queries], k[keys], i, j) - log_total[queries][:, None])
            d_scores = weights * (dot(d_out[queries], v[keys], trans_b=True) - expected[queries][:, None])
            return queries, keys, weights.astype(q.dtype), (d_scores * width**-0.5).astype(q.dtype)

        def for_keys(i, sums):
            queries, _, weights, d_scores = recompute(i, own)
            return sums[0] + dot(d_scores.T, q[queries]), sums[1] + dot(weights.T, d_out[queries])

        def for_queries(j, total):
            _, keys, _, d_scores = recompute(own, j)
            return total + dot(d_scores, k[keys])

        own, zeros = pl.program_id(0), jnp.zeros((block, width))
        dk[...], dv[...] = (x.astype(q.dtype) for x in lax.fori_loop(own, steps, for_keys, (zeros, zeros)))
        dq[...] = lax.fori_loop(0, own + 1, for_queries, zeros).astype(q.dtype)

    def forward(q, k, v):
        out, log_total = call(
            attend, [q, like(length)], grid=steps, in_specs=[part, every, every], out_specs=[part, entries]
        )(q, k, v)
        return out, (q, k, v, out, log_total)

    def backward(saved, d_out):
        q, k, v, out, log_total = saved
        expected = (out.astype("float32") * d_out).sum(1)
        return call(gradients, [q, k, v], grid=steps, out_specs=[part] * 3)(q, k, v, d_out, log_total, expected)

    head = jax.custom_vjp(lambda q, k, v: forward(q, k, v)[0])
    head.defvjp(forward, backward)
    return head


@cases(float32=("float32", 48, 16, 16, "highest"), bfloat16=("bfloat16", 128, 64, 64, None))
def attention(call, dtype, length, width, block, precision):
    def fun(q, k, v, cotangent):
        out, pull_back = jax.vjp(jax.vmap(flash_attention(call, length, width, block, precision)), q, k, v)
        return out, *pull_back(cotangent)

    return fun, *[data(2, length, width, dtype=dtype, seed=seed) for seed in range(4)]


def assert_same(got, want, title=""):
    """Floats may differ by rounding, in a function or in the order of a sum."""
    for index, (x, y) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if jnp.issubdtype(x.dtype, jnp.floating):
            tolerance = {2: 3e-2 if x.dtype == "bfloat16" else 4e-3, 4: 2e-5, 8: 1e-12}[x.dtype.itemsize]
            x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
            np.testing.assert_allclose(x, y, tolerance, tolerance, err_msg=f"{title} result {index}")
        else:
            np.testing.assert_array_equal(x, y, f"{title} result {index}")


def interpreted(build, **compiler_options):
    fun, *args = build(functools.partial(pl.pallas_call, interpret=True))
    return jax.jit(fun, compiler_options=compiler_options)(*args)
