import copy
import pickle

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P, lax
from mini_jax.experimental import checkify
from mini_jax.experimental import pallas as pl
from mini_jax.sharding import AxisType, NamedSharding

X = data(4, 5, 6)
ways = pytest.mark.parametrize("way", [lambda f: f, jax.jit], ids=["eager", "jit"])


def zeros(*shape):
    return jax.new_ref(jnp.zeros(shape))


VIEWS = {
    "whole": (lambda r: r, lambda x: x),
    "integers": (lambda r: r.at[1, -2], lambda x: x[1, -2]),
    "strides": (lambda r: r.at[::2, ..., ::-2], lambda x: x[::2, ..., ::-2]),
    "ds": (lambda r: r.at[:, pl.ds(jnp.int32(1), 2, 3)], lambda x: x[:, 1::3]),
    "arrays": (lambda r: r.at[np.array([[0], [3]]), :, np.array([5, 1])], lambda x: x[[[0], [3]], :, [5, 1]]),
    "chain": (lambda r: r.at[1:, ::2].at[jnp.int32(-1)].at[1:, 2], lambda x: x[1:, ::2][-1][1:, 2]),
    "reshape": (lambda r: r.at[1:3].reshape(-1, 4).at[3:9, 1], lambda x: x[1:3].reshape(-1, 4)[3:9, 1]),
    "transpose": (lambda r: r.transpose((2, 0, 1)).at[2], lambda x: x.transpose(2, 0, 1)[2]),
    "empty": (lambda r: r.at[2:2], lambda x: x[2:2]),
}


@ways
@pytest.mark.parametrize(("view", "reference"), VIEWS.values(), ids=VIEWS)
def test_a_view_reads_and_writes_the_elements_that_numpy_names(way, view, reference):
    places = reference(np.arange(X.size).reshape(X.shape))
    new, ref, want = data(*places.shape, seed=1), jax.new_ref(X), X.copy()

    def use(ref):
        old = jax.ref.swap(view(ref), ..., new)
        view(ref).addupdate(1.0)
        return old

    assert_close(way(use)(ref), reference(X))
    want.flat[places.ravel()] = new.ravel() + 1
    assert_close(ref[...], want)


def test_a_bitcast_packs_adjacent_rows():
    ref = jax.new_ref(jnp.array([[1, 2], [3, 4]], "uint16"))
    assert ref.bitcast("uint32")[...].tolist() == [[3 << 16 | 1, 4 << 16 | 2]]
    ref.bitcast("uint32")[0, 1] = 7 << 16 | 5
    assert ref[...].tolist() == [[1, 5], [3, 7]]


@pytest.mark.parametrize(
    "index", [(1,), (..., slice(1, 4, 2)), (np.zeros((2, 1), int), slice(None), np.zeros(3, int)), (slice(2), 0, 1)]
)
def test_an_indexer_knows_its_shape(index):
    assert pl.NDIndexer.from_indices_shape(index, X.shape).get_indexer_shape() == X[index].shape


@pytest.mark.parametrize("ahead_of_time", [False, True])
@pytest.mark.parametrize("closed_over", [False, True])
def test_jit_updates_the_buffer_itself(ahead_of_time, closed_over):
    ref, row = zeros(300, 100), jnp.ones(100)
    args = (3,) if closed_over else (3, ref)
    add = jax.jit(lambda i, table=ref: table.addupdate(row, i) or table[i])
    if ahead_of_time:
        add = add.lower(*args).compile()
        assert not [line for line in add.as_text().splitlines() if "f32[300,100]" in line and " copy(" in line]
    address = ref.unsafe_buffer_pointer()
    assert [float(add(*args).sum()) for _ in range(2)] == [100, 200]
    assert ref.unsafe_buffer_pointer() == address and ref[...].sum() == 200


def test_a_stand_in_can_describe_a_ref():
    compiled = jax.jit(lambda r: r.addupdate(2.0)).lower(jax.ShapeDtypeStruct((3,), "float32", is_ref=True)).compile()
    compiled(ref := zeros(3))
    assert ref[...].tolist() == [2, 2, 2]
    with pytest.raises(TypeError, match="compiled for Ref"):
        compiled(jnp.zeros(3))


@pytest.mark.parametrize("size", [3, 20_000])
def test_arrays_and_copies_do_not_share_memory_with_a_ref(size):
    first, second = jnp.zeros(size), jnp.ones(size)
    ref, bump = jax.new_ref(first), jax.jit(lambda r: r.addupdate(1.0))
    bump(ref)
    ref[...] = second
    others = [ref[...], copy.copy(ref), copy.deepcopy(ref), pickle.loads(pickle.dumps(ref))]
    bump(ref)
    bump(others[1])
    assert [float(x[0]) for x in (first, second, *others, ref)] == [0, 1, 1, 2, 1, 1, 2]


def test_a_ref_stays_on_its_device():
    device = jax.devices()[1]
    ref = jax.new_ref(jax.device_put(jnp.zeros(3), device))
    ref[...] = jnp.ones(3)
    assert ref[...].device == device


@ways
def test_control_flow_keeps_the_order_of_writes(way):
    def fill(out, rows, n):
        lax.fori_loop(0, n, lambda i, _: out.set(out[i] + 1, i + 1), None)
        lax.cond(n > 2, lambda: out.addupdate(10.0, 0), lambda: out.addupdate(20.0, 1))
        lax.scan(lambda _, row: (None, row.set(out.swap(out[0] + 1, 0))), None, rows)

    out, rows = zeros(4), zeros(2, 2)
    way(fill)(out, rows, jnp.int32(3))
    assert (out[...].tolist(), rows[...].tolist()) == ([12, 1, 2, 3], [[10, 10], [11, 11]])


def test_a_write_waits_for_a_loop_that_reads():
    def reverse(ref):
        out = lax.map(lambda i: ref[1 - i], jnp.arange(2))
        ref[0] = -5.0
        return out

    assert jax.jit(reverse)(jax.new_ref(jnp.arange(2.0))).tolist() == [1, 0]


def test_a_while_loop_keeps_the_writes_of_every_test():
    tests = jax.new_ref(0)
    assert lax.while_loop(lambda i: (tests.addupdate(1), i < 5)[1], lambda i: i + 1, 0) == 5
    assert tests[...] == 6


@ways
def test_vmap_gives_each_element_its_part(way):
    ref, scale = jax.new_ref(X[0]), jax.new_ref(2.0)
    way(jax.vmap(lambda column, i: column.set(column[i] * scale[...], i), (1, 0)))(ref, jnp.arange(6) % 5)
    assert_close(ref[...], X[0] * (1 + (np.arange(5)[:, None] == np.arange(6) % 5)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "checkpoint"])
def test_gradients_flow_through_inner_refs_and_outer_ones_are_written_once(wrap):
    calls = jax.new_ref(0)

    def multiply(ref, x):
        ref[0] *= x
        calls[...] += 1

    def product(xs):
        ref = jax.new_ref(jnp.ones(2))
        lax.scan(lambda _, x: (None, wrap(multiply)(ref, x)), None, xs)
        return ref[0]

    assert jax.grad(wrap(product))(jnp.array([2.0, 3.0, 5.0])).tolist() == [15, 10, 6]
    assert calls[...] == 3


def test_refs_as_primals_and_tangents():
    def scale(ref, x):
        ref[...] *= x
        return 2 * ref[...]

    ref, tangent = jax.new_ref(3.0), jax.new_ref(1.0)
    assert jax.jvp(scale, (ref, 5.0), (tangent, 1.0)) == (30, 16)
    assert (ref[...], tangent[...]) == (15, 8)
    assert jax.vjp(scale, ref, 2.0)[1](1.0) == (4, 30) and ref[...] == 30


def test_a_pullback_adds_gradients_to_refs():
    total = jax.new_ref(1.0)
    pull = jax.jit(lambda *xs: jax.vjp(lambda x, y, z: x * y * z, *xs)[1])(2.0, 3.0, 5.0)
    shares = pull.with_refs(total, jax.ad.GradValue(), jax.ad.DontWant())(1.0)
    assert shares == (jax.ad.GradRef(), 10, jax.ad.DidntWant()) and total[...] == 16


@ways
def test_a_backward_rule_writes_to_the_ref_of_each_call(way):
    spy = jax.custom_vjp(lambda ref, x: x)
    spy.defvjp(lambda ref, x: (x, ref), lambda ref, cotangent: (ref.set(cotangent), cotangent))
    inner = jax.jit(lambda ref, x: spy(ref, x) ** 2)
    loss, refs = jax.jit(lambda ref, x: inner(ref, x)), [zeros(), zeros()]
    gradient = way(jax.grad(loss, 1))
    assert loss(zeros(), 1.0) == 1
    assert [gradient(ref, x) for ref, x in zip(refs, [3.0, 4.0])] == [ref[...] for ref in refs] == [6, 8]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shard_map_splits_a_ref(axis_type):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,))
    ref, total = jax.new_ref(jax.device_put(jnp.arange(4.0), NamedSharding(mesh, P("x")))), zeros(2)

    def step(part):
        local = zeros(2)  # It comes to differ between the devices only inside the loop.
        lax.fori_loop(0, 2, lambda i, _: local.set(part[i], i), None)
        total[...] += lax.psum(local[...], "x")
        part[0] = lax.axis_index("x") - 5.0

    jax.jit(jax.shard_map(step, mesh=mesh, in_specs=P("x"), out_specs=None))(ref)
    assert (ref[...].tolist(), total[...].tolist()) == ([-5, 1, -4, 3], [2, 4])
    ref[...] = jnp.ones(4)
    assert ref.sharding.spec == P("x")
    with pytest.raises(ValueError, match="devices may write different values"):
        jax.shard_map(lambda part: total.set(part[...]), mesh=mesh, in_specs=P("x"), out_specs=None)(ref)


@ways
def test_checkify_keeps_writes(way):
    ref = zeros(2)
    error, _ = way(checkify.checkify(lambda r: r.set(jnp.log(r[0] - 1), 1), checkify.nan_checks))(ref)
    assert "nan" in error.get() and np.isnan(ref[1])


def escape(ref):
    kept = []
    jax.jit(lambda inner: kept.append(inner))(ref)
    return kept[0][...]


ERRORS = {
    "returned": (lambda r: jax.jit(lambda table: {"a": table})(r), ValueError, r"result\['a'\] is the .* table"),
    "returned from a branch": (lambda r: lax.cond(True, zeros, zeros), ValueError, "cannot be returned"),
    "twice": (lambda r: jax.jit(lambda a, b: None)(r, r), ValueError, "passed as b is also passed as a"),
    "twice to vmap": (lambda r: jax.vmap(lambda a, b: None)(r, r), ValueError, "passed as b is also passed as a"),
    "also closed over": (lambda r: jax.jit(lambda a: r[0])(r), ValueError, "passed as a is also closed over"),
    "mapped and closed over": (lambda r: jax.vmap(lambda a: r[0])(r), ValueError, "both closes over"),
    "mapped view": (lambda r: jax.vmap(lambda a: a[...])(r.T), NotImplementedError, "view of a ref"),
    "out of range": (lambda r: jax.jit(lambda table: table[0, 3])(r), IndexError, "table of jit.*index 3"),
    "slice out of range": (lambda r: r[pl.ds(1, 2)], IndexError, "out of bounds"),
    "long slice": (lambda r: r[pl.ds(0, 3)], IndexError, "needs a mask"),
    "wrong shape": (lambda r: r.set(jnp.ones(2), 0), ValueError, r"float32\[2\] value .* float32\[3\] part"),
    "wrong dtype": (lambda r: r.set(jnp.ones((2, 3), int)), ValueError, "astype"),
    "frozen": (lambda r: (jax.freeze(r), r[0]), ValueError, "frozen"),
    "frozen by a callee": (lambda r: jax.jit(jax.freeze)(r), ValueError, "Only the function that made"),
    "not read": (jnp.sin, TypeError, r"ref\[...\]"),
    "batched write": (lambda r: jax.vmap(lambda x: r.set(x))(jnp.ones(2)), ValueError, "mapped argument"),
    "differentiated write": (lambda r: jax.grad(lambda x: r.set(x) or x)(1.0), ValueError, "stop_gradient"),
    "gradient of another type": (lambda r: jax.vjp(jnp.sin, 1.0)[1].with_refs(r)(1.0), ValueError, "does not fit"),
    "escaped": (escape, jax.errors.UnexpectedTracerError, "has returned"),
    "exported": (lambda r: jax.export.export(jax.jit(lambda: r[0]))(), ValueError, "cannot be exported"),
}


@pytest.mark.parametrize(("misuse", "error", "message"), ERRORS.values(), ids=ERRORS)
def test_errors(misuse, error, message):
    with pytest.raises(error, match=message) as caught:
        misuse(zeros(2, 3))
    assert str(caught.value).count("\n  At ") <= 1
