"""Kernels as they are written for CUDA, evaluated by NumPy against the loop."""

import functools
import re

import numpy as np
import pytest
from pallas_kernels import KERNELS, PROMISE, assert_same, copy, interpreted, like, rows, whole
from random_kernels import random_kernel
from support import data, edges
from triton_evaluator import as_on_cuda

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P, lax
from mini_jax.experimental import pallas as pl
from mini_jax.experimental.pallas import triton
from mini_jax.experimental.pallas._triton import kernel as assembly
from mini_jax.experimental.pallas._triton import resources

QUICK = """blocks-odd_and_ragged input_blocks-halo overhang_is_read_back batched-two aliased-read_later
    indexed-picked_masked indexed-strided integers-int8 conversions-float32 reductions_with_nan product-odd_sizes loops
    branches atomic-max_float32 spin_lock layer_norm matmul-ragged""".split()


def only_path(fun, *args):
    (path,) = pl.explain(fun, *args, platform="cuda")
    return path


def text_for(platform, fun, *args):
    return jax.jit(fun).trace(*args).lower(lowering_platforms=[platform]).as_text()


def check_native(build):
    fun, *args = build(pl.pallas_call)
    paths = pl.explain(fun, *args, platform="cuda")
    assert paths and all(path.is_native for path in paths), paths
    assert_same(as_on_cuda(fun, *args), interpreted(build))


@pytest.mark.parametrize("name", KERNELS)
def test_native_kernels_give_the_results_of_the_loop(name, scale):
    if name not in scale(QUICK, KERNELS):
        pytest.skip("It runs with --full-size.")
    check_native(KERNELS[name])


def test_64_bits(x64, scale):
    def fun(x, n):
        return x.astype("int64"), x.astype("uint64"), n.astype("float64"), lax.div(n, n[::-1]), lax.clz(n), jnp.sqrt(x)

    check_native(lambda call: whole(call, fun, edges("float64"), edges("int64")))
    check_native(
        lambda call: whole(
            call,
            lambda x: [f(x, x.T).view("int64") * (x == x) * (x == x).T for f in (lax.max, lax.min)],
            edges("float64")[None],
        )
    )
    for name in scale(
        [], ["stores_in_a_loop", "indexed-window_masked", "indexed-pairs", "blocks-flattened", "masked_tail"]
    ):
        check_native(KERNELS[name])


def test_random_kernels(scale):
    """Those that are not shown to be independent keep the loop, so a wrong analysis shows as a wrong result."""
    seeds, native = range(scale(6, 200)), 0
    for seed in seeds:
        fun, *args = (build := functools.partial(random_kernel, seed))(pl.pallas_call)
        if only_path(fun, *args).is_native:
            native += 1
            # Before jaxlib 0.12, this pass misplaces a window of a window if either starts out of range.
            want = interpreted(build, xla_disable_hlo_passes="algsimp")
            assert_same(as_on_cuda(fun, *args, seed=seed), want, f"seed {seed}")
    assert len(seeds) // 3 <= native


def test_the_evaluator_finds_steps_that_depend_on_each_other():
    def kernel(x, out):
        out[x[pl.program_id(0)]] = pl.program_id(0)

    fun, x = pl.pallas_call(kernel, like(2, dtype="int32"), grid=32, compiler_params=PROMISE), np.zeros(32, np.int32)
    assert fun(x)[0] == 31 != as_on_cuda(fun, x)[0][0]


def accumulate(x, out):
    out[...] += x[...]


def neighbours(x, out):
    out[pl.ds(2 * pl.program_id(0), 3)] = x[...][:3]


def follow(x, out):
    out[pl.program_id(0)] = out[pl.program_id(0) - 1]


def mixed_atomics(x, out):
    triton.atomic_add(out, ..., x[...])
    triton.atomic_max(out, ..., x[...])


def tickets(x, out):
    triton.atomic_add(out, ..., triton.atomic_add(out, ..., x[...]))


def through_scratch(x, out, scratch):
    pl.when(x[0] > 0)(lambda: scratch.set(x[...]))
    out[pl.program_id(0)] = scratch[0]


def applying(fun):
    return lambda x, out: out.set(fun(x[...]))


@pytest.mark.parametrize(
    "kernel, x, options, reason",
    [
        (copy, like(8), {"interpret": True}, "interpret"),
        (accumulate, like(8), {"grid": 2}, "same elements of out, so their order"),
        (accumulate, like(8), {"grid": 2, "compiler_params": PROMISE}, "same elements of out, so their order"),
        (neighbours, like(8), {"grid": 3}, "may touch the same elements of out"),
        (follow, like(8), {"grid": 8}, "may touch"),
        (mixed_atomics, like(8), {"grid": 2}, "may touch"),
        (tickets, like(8), {"grid": 2}, "may touch"),
        (tickets, like(8, dtype="int8"), {"grid": 2, "compiler_params": PROMISE}, "at least 32 bits"),
        (through_scratch, like(8), {"grid": 8, "scratch_shapes": [like(8)], "compiler_params": PROMISE}, "of scratch"),
        (copy, like(8), {"grid": 0}, "no steps"),
        (copy, like(0), {}, "empty"),
        (copy, like(512, 512), {}, "smaller blocks"),
        (copy, like(8, dtype="complex64"), {}, "dtype complex64"),
        (applying(jnp.sort), like(8), {}, "operation sort"),
        (applying(lambda x: x @ x), like(256, 256), {}, "shared memory"),
        (lambda x, out: pl.debug_print("{}", x[0]), like(8), {}, "debug_callback"),
    ],
)
def test_other_kernels_keep_the_loop(kernel, x, options, reason):
    fun = pl.pallas_call(kernel, x, **options)
    path = only_path(fun, x)
    assert not path.is_native and path.ir is None and reason in path.reason and "loop over its grid" in str(path)
    assert "triton" not in text_for("cuda", fun, x)


def test_paths_under_transformations_and_on_other_platforms():
    double = pl.pallas_call(
        applying(lambda x: 2 * x), like(4, 8), grid=2, in_specs=[rows(2, 8)], out_specs=rows(2, 8), name="double"
    )
    x = data(4, 8)
    assert str(only_path(lambda x: lax.scan(lambda x, _: (double(x), None), x, length=3)[0], x)).startswith(
        "double runs as a Triton"
    )
    assert all(
        "custom_vjp" in path.reason for path in pl.explain(jax.grad(lambda x: double(x).sum()), x, platform="cuda")
    )
    assert "not known" in only_path(lambda n: pl.pallas_call(copy, x, grid=n)(x), 1).reason
    for platform in ("cpu", "rocm", "tpu"):
        assert platform in pl.explain(double, x, platform=platform)[0].reason
        assert "triton" not in text_for(platform, double, x)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    sharded = jax.shard_map(double, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert "xla.gpu.triton" in text_for("cuda", sharded, like(8, 8))
    with pytest.raises(ValueError, match="platform is"):
        pl.explain(double, x, platform="H100")


@pytest.mark.parametrize("name", ["blocks-ragged", "masked_tail", "softmax", "layer_norm", "matmul-bfloat16"])
def test_usual_kernels_need_no_filling_and_no_clamps(name):
    fun, *args = KERNELS[name](pl.pallas_call)
    assert "output_operand_aliases" not in text_for("cuda", fun, *args)
    assert not re.search("minsi|maxsi", only_path(fun, *args).ir)


def test_an_alias_is_updated_in_place_unless_its_input_is_read_later():
    for name, count in (("aliased-read_first", 2), ("aliased-read_later", 3)):
        assert only_path(*KERNELS[name](pl.pallas_call)).ir.count("tt.divisibility") == count


@pytest.mark.parametrize(
    "precision, mode",
    [(None, "tf32"), ("high", "tf32"), ("highest", "ieee"), ("F32_F32_F32", "ieee"), ("TF32_TF32_F32_X3", "tf32x3")],
)
def test_products_follow_the_precision(precision, mode):
    with jax.default_matmul_precision(precision):
        path = only_path(pl.pallas_call(applying(lambda x: x @ x), like(32, 32)), like(32, 32))
    assert f"inputPrecision = {mode} " in path.ir


def test_large_arrays_and_grids(monkeypatch):
    x = like(2**16, 2**16)
    fun = pl.pallas_call(copy, x, grid=2**16, in_specs=[rows(1, 2**16)], out_specs=rows(1, 2**16))
    assert "xi64>" in only_path(fun, x).ir
    monkeypatch.setattr(assembly, "MOST_STEPS_ANALYSED", 3)
    assert not only_path(*KERNELS["blocks-even"](pl.pallas_call)).is_native
    check_native(lambda call: KERNELS["blocks-even"](functools.partial(call, compiler_params=PROMISE)))


def test_threads_and_stages_fit_the_gpu(monkeypatch):
    def kernel(x, out):
        def add(k, total):
            return total + pl.dot(x[k], x[k + 1])

        out[...] = lax.fori_loop(0, 7, add, jnp.zeros((64, 64)))

    def options(capability):
        monkeypatch.setattr(resources, "compute_capability", lambda: capability)
        fun = pl.pallas_call(kernel, like(64, 64), compiler_params=triton.CompilerParams(num_warps=2, num_stages=5))
        return re.findall(r"num_\w+ = (\d+)", text_for("cuda", fun, like(8, 64, 64)))

    assert [options(capability) for capability in ("9.0", "8.9", "7.5")] == [["2", "5"], ["2", "2"], []]
    with pytest.raises(ValueError, match="power of two"):
        triton.CompilerParams(num_warps=3)
