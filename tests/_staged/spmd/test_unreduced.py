"""Axes along which each device holds one term of a sum, and those whose gradients are such."""

import pickle
import re

import numpy as np
import primitive_cases
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import NamedSharding, P, export, lax
from mini_jax.sharding import AxisType

pytestmark = pytest.mark.usefixtures("explicit_mesh")

X, W, TERMS = data(8, 4), data(4, 6), data(2, 4, 6)
TOTAL = TERMS.sum(0)
UX, RX = P(unreduced={"x"}), P(reduced={"x"})


def collectives(fun, *args):
    """Returns the collectives that are compiled outside all loops, and those inside."""
    text = jax.jit(fun).lower(*args).compile().as_text()
    inner, entry = text.split("\nENTRY ")
    pattern = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\("
    return re.findall(pattern, entry), re.findall(pattern, inner)


def from_terms(terms):
    """Returns the array of which the devices along "x" hold these two terms."""
    sharding = NamedSharding(jax.sharding.get_mesh(), UX)
    blocks = [jax.device_put(terms[i // 2], device) for i, device in enumerate(sharding.mesh.devices.flat)]
    return jax.make_array_from_single_device_arrays(terms.shape[1:], sharding, blocks)


def test_specs():
    spec = P("x", unreduced={"y"})
    assert repr(spec) == "P('x', unreduced={'y'})" and spec != P("x") and spec != ("x",)
    assert pickle.loads(pickle.dumps(spec)) == spec
    assert spec + P(None, reduced={"z"}) == P("x", None, unreduced={"y"}, reduced={"z"})
    assert str(jax.typeof(jax.reshard(X, spec))) == "float32[8@x,4]{U:y}"
    auto = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    for error, make in [
        (ValueError, lambda: P("x", reduced={"x"})),
        (ValueError, lambda: P(unreduced={"x"}, reduced={"x"})),
        (TypeError, lambda: P(unreduced="x")),
        (TypeError, lambda: spec + (None,)),
        (ValueError, lambda: NamedSharding(auto, UX)),
        (ValueError, lambda: jax.reshard(X, P(unreduced={"z"}))),
        (TypeError, lambda: jax.reshard(X > 0, UX)),
    ]:
        with pytest.raises(error):
            make()


def test_an_array_is_the_sum_of_its_terms(explicit_mesh):
    u = from_terms(TERMS)
    assert_close([shard.data for shard in u.addressable_shards], list(TERMS[[0, 0, 1, 1]]))
    assert not u.sharding.is_fully_replicated and "unreduced" in repr(u)
    other = NamedSharding(jax.make_mesh((4,), ("z",), devices=jax.devices()[::-1]), P(unreduced={"z"}))
    for same in [
        u,
        pickle.loads(pickle.dumps(u)),
        jax.device_put(u, jax.devices()[3]),
        jax.device_put(u, other),
        jax.device_put(TOTAL, UX),
        jax.make_array_from_callback(TOTAL.shape, u.sharding, TOTAL.__getitem__),
        jax.jit(lambda: u)(),
        jax.jit(lambda x: x, in_shardings=UX)(TOTAL),
        jax.jit(jnp.copy, out_shardings=P("x", "y"))(u),
    ]:
        assert_close(np.asarray(same), TOTAL)
    with pytest.raises(ValueError, match="terms, not copies"):
        _ = u.addressable_shards[0].replica_id


SPECS = [P(("y", "x")), P(None, "y", unreduced={"x"}), P(unreduced={"x", "y"}), P("x", reduced={"y"}), P("x", "y")]


@pytest.mark.parametrize("first", range(len(SPECS)))
def test_resharding_keeps_the_value(first, scale):
    x = jax.device_put(X, SPECS[first])
    for spec in scale([SPECS[(first + 1) % len(SPECS)]], SPECS):
        y = jax.reshard(x, spec)
        assert y.sharding.is_equivalent_to(NamedSharding(y.sharding.mesh, spec), 2)
        assert_close(np.asarray(y), X)


ROWS = np.array([3, 0, 3])
LINEAR = {
    "shift": lambda m, u: 1 - 2 * u + W,
    "product": lambda m, u: X @ (u / 3) @ W.T,
    "where": lambda m, u: m.where(W > 0, u, 5.0),
    "layout": lambda m, u: m.concatenate([m.pad(u.T[::-1], 1, constant_values=2.0).ravel(), W[0]]),
    "indexing": lambda m, u: m.cumsum(u[ROWS], 1).mean(0),
}


def test_linear_operations_work_on_each_term():
    u = from_terms(TERMS)

    def every(u):
        return [fun(jnp, u) for fun in LINEAR.values()]

    assert collectives(every, u) == ([], [])
    results = jax.jit(every)(u)
    assert all(y.sharding.spec.unreduced == {"x"} for y in results)
    assert_close(results, [fun(np, TOTAL) for fun in LINEAR.values()])
    assert_close(u + 1, TOTAL + 1)


REFUSED = {
    "sin": jnp.sin,
    "square": lambda u: u * u,
    "reciprocal": lambda u: 1 / u,
    "gram": lambda u: u.T @ u,
    "max": jnp.max,
    "rounding": lambda u: u.astype(int),
    "comparison": lambda u: u > 0,
    "sort": jnp.sort,
    "relu": jax.nn.relu,
    "filled": lambda u: lax.gather(
        u, ROWS[:, None], lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 6), mode="fill", fill_value=1
    ),
    "in a loop": lambda u: lax.fori_loop(0, 2, lambda i, x: jnp.exp(x) + u, jnp.zeros(u.shape)),
    "callback": jax.jit(lambda u: jax.pure_callback(np.exp, jax.ShapeDtypeStruct(u.shape, u.dtype), u)),
}


@pytest.mark.parametrize("fun", REFUSED.values(), ids=REFUSED.keys())
def test_other_operations_refuse(fun):
    for run in (fun, jax.jit(fun)):
        with pytest.raises((NotImplementedError, TypeError), match="term"):
            run(from_terms(TERMS))


def test_control_flow():
    def run(u, flag):
        total, steps = lax.scan(lambda c, row: (c / 2 + row, c), jnp.ones(6), u)
        _, doubled = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, 2 * c[1]), (0, u))
        return total, steps, doubled, lax.cond(flag, lambda: u, lambda: jnp.asarray(W)), jax.vmap(jnp.sum)(u)

    assert collectives(run, from_terms(TERMS), False) == ([], [])
    assert_close(jax.jit(run)(from_terms(TERMS), False), run(TOTAL, False))


IMAGES, KERNEL, LABELS = data(4, 2, 6), data(3, 2, 3), data(8, dtype="int32", low=0, high=4)
SUMS = {
    "product": (lambda x, out: jnp.einsum("bi,bj->ij", x, x, out_sharding=out), X, X.T @ X),
    "sum": (lambda x, out: lax.reduce_sum(x, [0], out_sharding=out), X, X.sum(0)),
    "count": (lambda x, out: jnp.bincount(x, length=4, out_sharding=out), LABELS, np.bincount(LABELS, minlength=4)),
}


@pytest.mark.parametrize("fun, x, want", SUMS.values(), ids=SUMS.keys())
def test_sums_are_left_unfinished(fun, x, want):
    x = jax.device_put(x, P(("x", "y")))
    for axes, count in [({"x", "y"}, 0), ({"y"}, 1)]:
        run = jax.jit(lambda x: fun(x, P(unreduced=axes)))  # noqa: B023
        assert collectives(run, x) == (["all-reduce"] * count, [])
        assert_close(run(x), want)


def test_an_eager_product_is_left_unfinished():
    x = jax.device_put(X, P("x"))
    terms = [shard.data for shard in jnp.matmul(x.T, x, out_sharding=UX).addressable_shards[::2]]
    assert_close(terms, [X[:4].T @ X[:4], X[4:].T @ X[4:]])


def loss(weights, batch):
    table, kernel, layers, bias = weights
    tokens, images = batch
    features = lax.conv(images, kernel.astype(jnp.float32), (1,), "SAME").mean(1)
    hidden = table.at[tokens].get(out_sharding=jax.typeof(features).sharding) + features
    hidden, _ = lax.scan(jax.checkpoint(lambda h, w: (jnp.tanh(h @ w + bias), None)), hidden, layers)
    return jnp.where(hidden > -0.5, hidden**2, 0).mean() + jnp.sqrt((bias**2).sum())


WEIGHTS = data(4, 6), KERNEL, data(2, 6, 6) / 3, data(6)
BATCHES = data(3, 4, dtype="int32", low=0, high=4), data(3, 4, 2, 6)


def test_gradients_accumulate_over_microbatches_with_one_all_reduce():
    def accumulate(weights, batches, taken=RX, kept=UX):
        weights = jax.reshard(weights, taken)

        def add(total, batch):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(weights, batch)), None

        total, _ = lax.scan(add, jax.reshard(jax.tree.map(jnp.zeros_like, weights), kept), batches)
        return jax.reshard(total, P())

    batches = jax.device_put(BATCHES, P(None, "x"))
    assert collectives(accumulate, WEIGHTS, batches) == (["all-reduce"], [])
    plain = jax.jit(accumulate, static_argnums=(2, 3))
    assert "all-reduce" in collectives(lambda *args: plain(*args, P(), P()), WEIGHTS, batches)[1]
    assert_close(jax.jit(accumulate)(WEIGHTS, batches), plain(WEIGHTS, BATCHES, P(), P()))


def test_a_gathered_weight_gets_its_gradient_by_one_scatter():
    def gradient(w, x):
        def total(w):
            whole = jax.reshard(w, RX)
            return lax.map(lambda rows: jnp.sin(rows @ whole).sum(), x).sum()

        return jax.grad(total)(w)

    args = jax.device_put(W, P("x")), jax.device_put(X.reshape(2, 4, 4), P(None, "x"))
    assert collectives(gradient, *args) == (["all-gather", "reduce-scatter"], [])
    assert_close(jax.jit(gradient)(*args), X.T @ np.cos(X @ W))


def test_derivatives_exchange_the_two_kinds():
    u, r = from_terms(TERMS), jax.device_put(W, RX)
    du, dr = jax.jit(jax.grad(lambda u, r: jnp.sin(jax.reshard(u * r, P())).sum(), (0, 1)))(u, r)
    assert (du.sharding.spec, dr.sharding.spec) == (P(None, None, reduced={"x"}), P(None, None, unreduced={"x"}))
    assert_close((du, dr), (np.cos(TOTAL * W) * W, np.cos(TOTAL * W) * TOTAL))
    assert_close(jax.grad(lambda r: jnp.linalg.slogdet(r[:, :4])[1])(r)[:, :4], np.linalg.inv(W[:, :4]).T, 1e-4)


MANUAL = {
    "psum": (lambda u: lax.psum(u + 1, "x") ** 2, UX, P(), lambda t: (t + 1) ** 2),
    "psum_scatter": (lambda u: lax.psum_scatter(u, "x", tiled=True) ** 2, UX, P("x"), lambda t: t**2),
    "to unreduced": (lambda x: lax.pcast(x**2, "x", to="unreduced"), P("x"), UX, lambda t: t[:2] ** 2 + t[2:] ** 2),
    "implied": (lambda x: x**2, P("x"), UX, lambda t: t[:2] ** 2 + t[2:] ** 2),
    "to reduced": (lambda x: lax.pcast(x, "x", to="reduced") ** 2, P(), RX, lambda t: t**2),
    "gathered": (lambda x: lax.all_gather(x, "x", tiled=True, to="reduced") ** 2, P("x"), RX, lambda t: t**2),
    "to varying": (lambda r: r**2 * lax.axis_index("x"), RX, P("x"), lambda t: jnp.concatenate([0 * t, t**2])),
    "loop": (lambda u: lax.fori_loop(0, 2, lambda i, c: c + u, jnp.ones((4, 6))), UX, UX, lambda t: 1 + 2 * t),
}


@pytest.mark.parametrize("name", MANUAL)
@pytest.mark.parametrize("how", [{}, {"check_vma": False}, {"axis_names": {"x"}}], ids=["checked", "not", "partly"])
def test_shard_map(name, how, scale):
    fun, taken, given, plain = MANUAL[name]
    if "check_vma" in how and name in ("psum", "loop"):  # Without types, the constant is added to each term.
        plain = {"psum": lambda t: (t + 2) ** 2, "loop": lambda t: 2 + 2 * t}[name]
    if how and name not in scale(("psum_scatter", "gathered"), MANUAL):
        pytest.skip("Only at full size.")
    x = from_terms(TERMS) if taken is UX else jax.device_put(TOTAL, taken)
    mapped = jax.shard_map(fun, in_specs=taken, out_specs=given, **how)
    got = jax.jit(jax.value_and_grad(lambda x: jnp.sin(jax.reshard(mapped(x), P())).sum()))(x)
    assert_close(got, jax.value_and_grad(lambda t: jnp.sin(plain(t)).sum())(TOTAL), 1e-4)


MISUSED = {
    "not linear": (jnp.exp, UX, UX, NotImplementedError),
    "beside what varies": (lambda u: u * lax.axis_index("x"), UX, UX, TypeError),
    "gathered": (lambda u: lax.all_gather(u, "x"), UX, P(), TypeError),
    "pmax": (lambda u: lax.pmax(u, "x"), UX, P(), TypeError),
    "not in out_specs": (lambda u: u, UX, P(), ValueError),
    "copies as terms": (lambda x: x, P(), UX, ValueError),
    "cast of copies": (lambda x: lax.pcast(x, "x", to="unreduced"), P(), UX, ValueError),
    "cast of blocks": (lambda x: lax.pcast(x, "x", to="reduced"), P("x"), RX, ValueError),
}


@pytest.mark.parametrize("fun, taken, given, error", MISUSED.values(), ids=MISUSED.keys())
def test_shard_map_refuses(fun, taken, given, error):
    with pytest.raises(error, match="'x'"):
        jax.shard_map(fun, in_specs=taken, out_specs=given)(W)


def test_beside_automatic_axes():
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit, AxisType.Auto))):
        x = jax.device_put(X, P("x", "y"))
        gram = jax.jit(lambda x: jnp.matmul(x.T, x, out_sharding=UX))(x)
        assert gram.sharding.spec.unreduced == {"x"}
        assert_close(jax.reshard(gram + gram, P("x")), 2 * X.T @ X)


def test_debug_nans_looks_at_the_sum():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="mul"):
        jax.jit(lambda u: (u - u) * np.inf)(from_terms(TERMS))


def test_exports():
    u, r = from_terms(TERMS), jax.device_put(W, RX)
    exported = export.deserialize(export.export(jax.jit(lambda u, r: u * r + 1))(u, r).serialize(vjp_order=1))
    assert exported.in_avals == (jax.typeof(u), jax.typeof(r))
    assert_close(exported.call(u, r), TOTAL * W + 1)
    assert_close(exported.call(TOTAL, r), TOTAL * W + 1)
    assert_close(jax.jit(jax.grad(lambda *xs: jax.reshard(exported.call(*xs), P()).sum(), (0, 1)))(u, r), (W, TOTAL))


CASES = {
    name: case
    for name, case in primitive_cases.all_cases().items()
    if case.args and case.args[0].dtype == np.float64 and not name.startswith(("collectives", "refs"))
}


@pytest.mark.parametrize("part", range(8))
def test_no_primitive_gives_a_wrong_number(part, x64, scale):
    """Each either refuses an unreduced operand or is right on it, and each has a right gradient for a reduced one."""
    for name in list(CASES)[::-1][part :: scale(1000, 8)]:
        (x, *rest), fun = CASES[name].args, CASES[name].fun
        if not np.isfinite(x).all():
            continue

        def run(x):
            return jax.tree.leaves(fun(x, *map(jnp.asarray, rest)))  # noqa: B023

        def total(x):
            return sum([jnp.real(y).sum() for y in run(x) if jnp.issubdtype(y.dtype, jnp.inexact)], 0.0)

        with jax.set_mesh(None):
            want, slope = run(jnp.asarray(x)), jax.grad(total)(jnp.asarray(x))
        try:
            got = jax.jit(run)(from_terms(np.stack([x - 1.5, np.full_like(x, 1.5)])))
        except (NotImplementedError, TypeError) as error:
            assert "term" in str(error), name
        else:
            assert_close(got, want, 1e-5)
        assert_close(jax.jit(jax.grad(total))(jax.device_put(x, RX)), slope, 1e-5)
