import functools
import itertools
import re

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P, lax
from mini_jax._core.jaxpr import subprograms
from mini_jax._core.refs import AbstractRef
from mini_jax.experimental import pallas as pl
from mini_jax.experimental.pallas import tpu, triton

X = np.arange(8, dtype="float32")
PAIRS = pl.BlockSpec((2,), lambda i: i)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def copy(x_ref, out_ref):
    out_ref[...] = x_ref[...]


def matmul(x, y, **options):
    """A product in blocks of 4, which need not divide the matrices."""

    def kernel(x_ref, y_ref, out_ref, sum_ref):
        k = pl.program_id(2)
        pl.when(k == 0)(lambda: sum_ref.set(0.0))
        inside = 4 * k + jnp.arange(4) < len(y)
        sum_ref[...] += pl.dot(jnp.where(inside, x_ref[...], 0), pl.load(y_ref, ..., mask=inside[:, None]))
        pl.when(k == pl.num_programs(2) - 1)(lambda: copy(sum_ref, out_ref))

    return pl.pallas_call(
        kernel,
        floats(len(x), y.shape[1]),
        grid=tuple(pl.cdiv(size, 4) for size in (len(x), y.shape[1], len(y))),
        in_specs=[pl.BlockSpec((4, 4), lambda i, j, k: (i, k)), pl.BlockSpec((4, 4), lambda i, j, k: (k, j))],
        out_specs=pl.BlockSpec((4, 4), lambda i, j, k: (i, j)),
        scratch_shapes=[tpu.VMEM((4, 4), jnp.float32)],
        **options,
    )(x, y)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((8, 12, 8), {"interpret": True}),
        ((7, 10, 5), {"compiler_params": tpu.CompilerParams(dimension_semantics=("parallel",) * 3)}),
        ((1, 3, 2), {"compiler_params": triton.CompilerParams(num_warps=4), "interpret": tpu.InterpretParams()}),
    ],
)
def test_blocked_product(sizes, options):
    x, y = data(*sizes[:2]), data(*sizes[1:])
    assert_close(matmul(x, y, **options), x @ y)


@pytest.mark.parametrize("seed", range(6))
def test_random_grids_agree_with_a_python_loop(seed):
    rng = np.random.default_rng(seed)
    grid, shape, block = (tuple(rng.integers(1, high, size).tolist()) for high, size in ((4, 3), (8, 2), (4, 2)))
    tables = [rng.integers(0, -(-np.array(shape) // block), (*grid, 2)) for _ in range(2)]
    specs = [pl.BlockSpec(block, lambda *ids, table=table: tuple(jnp.asarray(table)[ids])) for table in tables]
    x, start = data(*shape), data(*shape, seed=1)

    def kernel(x_ref, _, out_ref):  # The order of the steps matters.
        out_ref[...] = out_ref[...] / 2 + jnp.nan_to_num(x_ref[...]) + pl.program_id(1)

    call = pl.pallas_call(kernel, x, grid=grid, in_specs=specs, out_specs=specs[1], input_output_aliases={1: 0})
    source, want = np.pad(x, (0, 3)), np.pad(start, (0, 3))
    for ids in itertools.product(*map(range, grid)):
        read, write = (tuple(slice(i * n, i * n + n) for i, n in zip(table[ids], block)) for table in tables)
        want[write] = want[write] / 2 + source[read] + ids[1]
    assert_close(call(x, start), want[: shape[0], : shape[1]])


@pytest.mark.parametrize(
    ("spec", "want"),
    [
        (pl.BlockSpec((3,), lambda i: i + 1), [3, 4, 5, 6, 7, np.nan]),
        (pl.BlockSpec((3,), lambda i: i - 1), [6, 7, np.nan, 0, 1, 2]),
        (pl.BlockSpec((pl.Element(3),), lambda i: i + 1), [1, 2, 3, 2, 3, 4]),
        (pl.BlockSpec((pl.Element(3, (1, 1)),), lambda i: 7 * i), [np.nan, 0, 1, 6, 7, np.nan]),
        (pl.BlockSpec((pl.Squeezed(),), lambda i: 5 * i), [0, 0, 0, 5, 5, 5]),
        (pl.BlockSpec((3,)), [0, 1, 2, 0, 1, 2]),
    ],
)
def test_kinds_of_block(spec, want):
    call = pl.pallas_call(copy, floats(6), grid=2, in_specs=[spec], out_specs=pl.BlockSpec((3,), lambda i: i))
    assert_close(call(X), np.array(want))


def test_several_outputs_and_what_is_not_written():
    def kernel(x_ref, out):
        out["first"][0], out["sum"][...] = 1, x_ref[...].sum()

    out = pl.pallas_call(kernel, {"first": np.zeros(2, "int8"), "sum": floats()})(X)
    assert (out["first"].tolist(), out["sum"]) == ([1, -128], 28)


def test_control_flow_and_scoped_memory_inside_a_kernel():
    def kernel(n_ref, out_ref):
        def count_collatz_steps(n):
            def halve_or_grow(steps):
                lax.cond(n[...] % 2 == 0, lambda: n.set(n[...] // 2), lambda: n.set(3 * n[...] + 1))
                return steps + 1

            @pl.loop(1, -1, step=-1)
            def each(i):
                n[...] = n_ref[i]
                out_ref[i] = lax.while_loop(lambda _: n[...] > 1, halve_or_grow, 0)

        pl.run_scoped(count_collatz_steps, tpu.SMEM((), jnp.int32))

    n = np.array([1, 3, 6, 27], "int32")
    assert pl.pallas_call(kernel, n, grid=2, in_specs=[PAIRS], out_specs=PAIRS)(n).tolist() == [0, 7, 8, 111]


def test_traced_and_named_grid_axes():
    def kernel(out_ref):
        out_ref[pl.program_id(0), lax.axis_index("j")] = 10 * pl.num_programs(0) + jax.jit(
            pl.program_id, static_argnums=0
        )(1)

    call = jax.jit(lambda n: pl.pallas_call(kernel, np.zeros((3, 2), "int32"), grid=(("i", n), ("j", 2)))())
    assert call(2).tolist() == [[20, 21], [20, 21], [-(2**31)] * 2]
    assert (call(0) == -(2**31)).all()


def test_prefetched_scalars_choose_blocks_for_each_element_of_a_batch():
    chosen, in_order = pl.BlockSpec((2,), lambda i, order: order[i]), pl.BlockSpec((2,), lambda i, _: i)
    spec = tpu.PrefetchScalarGridSpec(1, grid=2, in_specs=[chosen], out_specs=in_order)
    call = pl.pallas_call(lambda _, x_ref, out_ref: tpu.sync_copy(x_ref, out_ref), floats(4), grid_spec=spec)
    assert jax.vmap(call, (0, None))(jnp.array([[3, 1], [0, 2]]), X).tolist() == [[6, 7, 2, 3], [0, 1, 4, 5]]


@pytest.mark.parametrize("index", [lambda: pl.ds(0, 16), lambda: pl.ds(pl.program_id(0), 16), lambda: jnp.arange(16)])
def test_masks_keep_loads_and_stores_inside_the_array(index):
    def kernel(x_ref, out_ref, old_ref):
        mask = jnp.arange(16) < 6
        doubled = 2 * triton.load(x_ref.at[index()], mask=mask, other=-1.0)
        old_ref[...] = pl.swap(out_ref, index(), doubled, mask=mask)

    out, old = pl.pallas_call(kernel, [X, floats(16)], grid=1, input_output_aliases={0: 0})(X)
    assert (out.tolist(), old.tolist()) == ([0, 2, 4, 6, 8, 10, 6, 7], [0, 1, 2, 3, 4, 5] + [-2] * 10)


@pytest.mark.parametrize(
    ("atomic", "ufunc"),
    [
        (triton.atomic_add, np.add),
        (triton.atomic_max, np.maximum),
        (triton.atomic_min, np.minimum),
        (triton.atomic_and, np.bitwise_and),
        (triton.atomic_or, np.bitwise_or),
        (triton.atomic_xor, np.bitwise_xor),
    ],
)
def test_atomics_count_every_update(atomic, ufunc):
    bins, values, want = np.array([0, 0, 2, 0, 1, 1]), np.array([3, 6, -1, 5, 12, 9]), np.array([7, 8, 2], "int32")

    def kernel(bins_ref, values_ref, _, out_ref):
        atomic(out_ref, bins_ref[...], values_ref[...], mask=values_ref[...] > 0)

    call = pl.pallas_call(kernel, want, grid=3, in_specs=[PAIRS, PAIRS, pl.BlockSpec()], input_output_aliases={2: 0})
    got = call(bins, values, want)
    ufunc.at(want, bins[values > 0], values[values > 0])
    assert_close(got, want)


def test_compare_and_swap_lets_one_step_win():
    def kernel(_, lock_ref, seen_ref):
        seen_ref[pl.program_id(0)] = triton.atomic_cas(lock_ref, 0, pl.program_id(0) + 5)

    lock, seen = pl.pallas_call(kernel, [np.int32(0), np.zeros(3, "int32")], grid=3, input_output_aliases={0: 0})(0)
    assert (lock, seen.tolist()) == (5, [0, 5, 5])


def test_check_bounds_spares_what_a_mask_leaves_out():
    def run(read):
        return pl.pallas_call(lambda x_ref, out_ref: out_ref.set(read(x_ref.at[jnp.arange(8) + 6])), X)(X)

    with jax.check_bounds():
        assert run(lambda view: triton.load(view, mask=jnp.arange(8) < 2)).sum() == 13
        with pytest.raises(IndexError, match="index 8"):
            run(lambda view: view[...])


def test_prints_come_in_the_order_of_the_steps(capsys):
    def kernel(x_ref, _):
        pl.debug_print("step {} has {}", pl.program_id(0), x_ref[0])

    pl.pallas_call(kernel, X, grid=2, in_specs=[PAIRS])(X)
    jax.effects_barrier()
    assert capsys.readouterr().out == "step 0 has 0.0\nstep 1 has 2.0\n"


def test_vmap_adds_grid_axes():
    x, y = data(5, 3, 6), data(2, 6, 5)
    batched = jax.vmap(jax.vmap(matmul, (1, None)), (None, 0))
    assert "grid=(2, 3, 2, 2, 2)" in str(jax.make_jaxpr(batched)(x, y))
    assert_close(batched(x, y), np.einsum("ibk,akj->abij", x, y))


def test_derivatives():
    x, y, dx, dy, weights = data(5, 6), data(6, 4), data(5, 6, seed=1), data(6, 4, seed=1), data(5, 4)
    assert_close(jax.jvp(matmul, (x, y), (dx, dy)), (x @ y, dx @ y + x @ dy))
    assert_close(jax.grad(lambda x: jnp.sum(matmul(x, y) * weights))(x), weights @ y.T)


@pytest.mark.parametrize("checked", [True, False])
def test_each_device_runs_the_grid_on_its_block(checked):
    x, y, mesh = data(10, 6), data(6, 3), jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(matmul, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"), check_vma=checked)
    assert_close(mapped(x, y), x @ y)


SIZE = 100_096


def whole_array_work(text):
    """Returns the instructions inside a compiled program's loops that make a whole array, except updates in place."""
    bodies = dict(re.findall(r"^%(\S+) \(.*?\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    pending, found = re.findall(r"body=%([\w.\-]+)", text), []
    assert pending
    for name in pending:
        for line in bodies[name].splitlines():
            called = re.findall(
                r"%([\w.\-]+)", "".join(re.findall(r"(?:branch_computations|calls)=(\{.*?\}|\S+)", line))
            )
            pending += called * (" conditional(" in line)
            line = bodies[called[0]].splitlines()[-1] if " fusion(" in line else line
            found += re.findall(rf"= \w+\[{SIZE}\]\S* ([\w\-]+)\(", line)
    return set(found) - {"get-tuple-element", "parameter", "dynamic-update-slice", "scatter"}


def accumulate(x_ref, out_ref):
    out_ref[...] += x_ref.swap(2 * x_ref[...])


def index_whole_arrays(x_ref, out_ref):
    part = pl.ds(128 * pl.program_id(0), 128)
    pl.when(x_ref[0] > 0)(lambda: out_ref.addupdate(x_ref[part], part))
    pl.store(out_ref, part, 1.0, mask=pl.load(out_ref, part, mask=jnp.arange(128) < 9) > 1)


def stepped(kernel, dtype, size=SIZE):
    spec, x = pl.BlockSpec((128,), lambda i: i) if kernel is accumulate else pl.BlockSpec(), jnp.ones(size, dtype)
    return pl.pallas_call(kernel, x, grid=size // 128, in_specs=[spec], out_specs=spec, input_output_aliases={0: 0}), x


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize(("kernel", "want"), [(accumulate, 2), (index_whole_arrays, 2 - (np.arange(128) < 9))])
def test_a_step_touches_only_its_blocks(kernel, want, dtype):
    call, x = stepped(kernel, dtype)
    compiled = call.lower(x).compile()
    assert not whole_array_work(compiled.as_text())
    assert (np.asarray(compiled(x)).astype("float32").reshape(-1, 128) == want).all()


def accesses(program):
    """Yields the name of each equation that reads or writes a ref, with the most elements that it moves."""
    for eqn in program.eqns:
        if inner := list(subprograms(eqn.params)):
            yield from itertools.chain(*map(accesses, inner))
        elif any(isinstance(x.aval, AbstractRef) for x in eqn.invars):
            yield eqn.primitive.name, max(x.aval.size for x in [*eqn.invars[1:], *eqn.outvars])


LOOPS = {
    "scan": lambda step: lax.fori_loop(0, 8, lambda i, _: step(i), None),
    "while": lambda step: lax.while_loop(lambda i: i < 8, lambda i: step(i) or i + 1, 0),
    "when": lambda step: lax.fori_loop(0, 9, lambda i, _: pl.when(i < 8)(lambda: step(i)), None),
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_kernel_is_recorded_with_the_accesses_that_it_makes(loop):
    def kernel(x_ref, out_ref):
        def step(i):
            part, even = pl.ds(8 * i, 8), jnp.arange(8) % 2 == 0
            out_ref[part] = x_ref[part]
            triton.store(out_ref.at[part], -triton.load(x_ref.at[part], mask=even), mask=even)
            triton.atomic_add(out_ref, part, jnp.ones(8))

        loop(step)

    x, fun = np.arange(64, dtype="float32"), pl.pallas_call(kernel, floats(64))
    assert_close(fun(x), np.where(x % 2, x, -x) + 1)
    (eqn,) = [eqn for eqn in jax.make_jaxpr(fun)(x).eqns if eqn.primitive.name == "pallas_call"]
    names = ["get", "set", "masked_get", "masked_set", "atomic_rmw"]
    assert list(accesses(eqn.params["launch"].kernel)) == [(name, 8) for name in names]


def test_a_scan_stacks_bfloat16_in_place():
    x = jnp.arange(SIZE).astype("bfloat16")
    compiled = jax.jit(lambda x: lax.map(jnp.negative, x)).lower(x).compile()
    assert not whole_array_work(compiled.as_text())
    assert_close(compiled(x), -np.asarray(x), 0)


def test_the_program_does_not_grow_with_the_grid():
    texts = [call.lower(x).as_text() for call, x in (stepped(accumulate, "float32", size) for size in (512, 2**20))]
    assert texts[0].count("\n") == texts[1].count("\n")


def call_with(kernel=copy, **options):
    return lambda: pl.pallas_call(kernel, **{"out_shape": X, "grid": 4} | options)(X)


def reading(*spec):
    return call_with(in_specs=[pl.BlockSpec(*spec)], out_specs=PAIRS)


ERRORS = {
    "rank": (reading((2, 2), lambda i: (i, 0)), ValueError, r"for x_ref: the block shape \(2, 2\)"),
    "output's rank": (call_with(out_specs=pl.BlockSpec(())), ValueError, "for out_ref: the block shape"),
    "empty block": (reading((0,)), ValueError, "for x_ref: a block cannot have the size 0"),
    "results": (reading((2,), lambda i: (i, 0)), ValueError, "for x_ref: the index map must return an index for each"),
    "arguments": (reading((2,), lambda i, j: i), TypeError, "for x_ref: the index map takes"),
    "float index": (reading((2,), lambda i: i / 2), ValueError, "for x_ref: .* integer scalars"),
    "block out of range": (reading((2,), lambda i: 4), ValueError, "for x_ref: the index map gives block 4"),
    "index out of range": (call_with(lambda x_ref, _: x_ref[8]), IndexError, "x_ref of pallas_call.*index 8"),
    "stored shape": (call_with(in_specs=[PAIRS]), ValueError, r"float32\[2\] value cannot be stored in .* out_ref"),
    "stored dtype": (call_with(out_shape=X.astype("int32")), ValueError, "out_ref of pallas_call.*astype"),
    "number of specs": (call_with(in_specs=[PAIRS] * 2), ValueError, "in_specs"),
    "returns": (call_with(lambda x_ref, _: x_ref[0]), ValueError, "must not return"),
    "grid": (call_with(grid=-1), ValueError, "grid cannot have the size -1"),
    "grid axis": (call_with(lambda *_: pl.program_id(1)), ValueError, r"program_id\(1\).* has 1 axes"),
    "outside a kernel": (lambda: pl.program_id(0), ValueError, "only inside a kernel"),
    "alias": (call_with(out_shape=floats(4), input_output_aliases={0: 0}), ValueError, "input_output_aliases has 0: 0"),
    "semaphore": (call_with(scratch_shapes=[tpu.SemaphoreType.DMA]), NotImplementedError, "semaphore needs .* nativ"),
    "remote copy": (call_with(lambda *refs: tpu.make_async_remote_copy(*refs)), NotImplementedError, "natively"),
    "race detection": (functools.partial(tpu.InterpretParams, detect_races=True), NotImplementedError, "detect_races"),
}


@pytest.mark.parametrize(("misuse", "error", "message"), ERRORS.values(), ids=ERRORS)
def test_errors(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


def test_a_traced_index_into_a_block_that_was_moved_inside():
    def kernel(x, out):
        out[pl.program_id(0)] = x[pl.program_id(0)]

    spec = pl.BlockSpec((4,), lambda i: 5 * i)
    found = pl.pallas_call(kernel, jax.ShapeDtypeStruct((3,), "int32"), grid=3, in_specs=[spec])(jnp.arange(12))
    assert found.tolist() == [0, 9, 10]
