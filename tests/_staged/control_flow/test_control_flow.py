import itertools

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.test_util import check_grads


@pytest.mark.parametrize("length", [0, 1, 5])
@pytest.mark.parametrize(("reverse", "unroll"), [(False, 1), (True, 1), (False, 2), (True, 3), (True, True)])
def test_scan_is_a_running_sum(length, reverse, unroll):
    xs = data(length, 2)
    total, sums = lax.scan(lambda c, x: (c + x, {"sum": c + x}), jnp.zeros(2), xs, reverse=reverse, unroll=unroll)
    order = slice(None, None, -1 if reverse else 1)
    assert_close([total, sums["sum"]], [xs.sum(0), np.cumsum(xs[order], 0)[order]])


def test_scan_without_inputs_promotes_a_weak_carry():
    total, ys = lax.scan(lambda c, _: (c + jnp.float16(1.5), None), 0, length=4)
    assert (total.dtype, float(total), ys) == (np.float16, 6, None)


def test_scan_carries_keys():
    def step(key, _):
        key, used = jax.random.split(key)
        return key, used

    key, looped = jax.random.key(1), []
    for _ in range(3):
        key, used = step(key, None)
        looped.append(used)
    assert (lax.scan(step, jax.random.key(1), length=3)[1] == jnp.stack(looped)).all()


def test_scan_stacks_only_the_residuals_that_change():
    def run(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(jnp.exp(w) @ h + x), None), xs[0], xs)[0]

    residuals = jax.tree.leaves(jax.vjp(run, data(4, 4), data(7, 4))[1])
    assert sorted(x.shape for x in residuals) == [(4, 4), (7, 4), (7, 4)]


def test_a_print_of_a_constant_is_not_hoisted_out_of_a_scan():
    seen = []

    def run(w):
        return lax.scan(lambda h, _: (jax.debug.callback(seen.append, w) or h * w, None), w, length=3)[0]

    assert jax.grad(run)(2.0) == 32
    jax.effects_barrier()
    assert len(seen) == 3


def power(x, rate, steps):
    return lax.fori_loop(0, steps, lambda i, y: y * rate, x)


power_gradient = jax.jit(jax.grad(power, (0, 1)))


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 8, 13, 1000])
def test_gradient_through_while_loop(steps, x64):
    rate = 1.001
    assert_close(power_gradient(2.0, rate, steps), (rate**steps, 2 * steps * rate ** (steps - 1)))


def test_while_loop_to_second_order_and_under_vmap(x64):
    steps = np.array([0, 5, 2])
    second = jax.vmap(jax.grad(jax.grad(jax.jit(power), 1), 1), (None, None, 0))(1.0, 1.5, steps)
    assert_close(second, steps * (steps - 1) * 1.5 ** (steps - 2.0))


@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
def test_a_finished_lane_gives_no_nan(order):
    """The body is undefined for a lane that has ended, and a product stops the `where` masks."""

    def run(w, x):
        return lax.while_loop(lambda y: y[0] > 1, lambda y: w @ jnp.sqrt(y - 1), x)[0]

    w, xs = np.float32([[0.9]]), np.float32([[0.5], [1.5], [30.0]])
    looped = sum(jax.grad(run)(w, x) for x in xs)
    if order == "grad of vmap":
        got = jax.grad(lambda w: jax.vmap(run, (None, 0))(w, xs).sum())(w)
    else:
        got = jax.vmap(jax.grad(run), (None, 0))(w, xs).sum(0)
    assert np.isfinite(looped).all()
    assert_close(got, looped)


def test_an_untaken_branch_gives_no_nan_under_vmap():
    def run(w, x):
        return lax.cond(x[0] > 0, lambda: w @ jnp.log(x), lambda: w @ x)

    xs = np.float32([[-1, -2], [2, 3]])
    assert_close(jax.grad(lambda w: jax.vmap(run, (None, 0))(w, xs).sum())(jnp.ones(2)), xs[0] + np.log(xs[1]))


@pytest.mark.parametrize(("index", "chosen"), [(-5, 0), (1, 1), (np.int8(127), 2), (np.uint32(2**32 - 1), 2)])
def test_switch_clamps(index, chosen, tier):
    assert lax.switch(index, [lambda x, i=i: x + i for i in range(3)], 10) == 10 + chosen


def test_platform_dependent_lowers_one_branch():
    f = jax.jit(jax.grad(lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.exp)))
    assert_close(f(1.0), np.cos(np.float32(1)))
    text = f.trace(1.0).lower(lowering_platforms=("tpu",)).as_text()
    assert "exponential" in text and "cosine" not in text


@pytest.mark.parametrize("batch_size", [None, 0, 2, 3, 9])
def test_map(batch_size):
    xs = data(5, 2)
    assert_close(lax.map(lambda x: {"y": x.sum()}, xs, batch_size=batch_size)["y"], xs.sum(1))


@pytest.mark.parametrize("size", [0, 1, 2, 3, 8, 11])
def test_associative_scan_keeps_the_order(size):
    matrices = data(size, 2, 2)
    products = np.reshape(list(itertools.accumulate(matrices, np.matmul)), (size, 2, 2))
    assert_close(lax.associative_scan(jnp.matmul, matrices), products)
    assert_close(lax.associative_scan(jnp.add, matrices.T, True, -1), np.cumsum(matrices[::-1], 0)[::-1].T)


def test_custom_root_is_differentiated_through_its_equation(x64):
    def bisect(f, guess):
        def halve(_, ends):
            middle = sum(ends) / 2
            return jnp.where(f(middle) < 0, middle, ends[0]), jnp.where(f(middle) < 0, ends[1], middle)

        return lax.fori_loop(0, 60, halve, (guess, guess + 10))[0]

    def cube_root(a):
        return lax.custom_root(lambda x: x**3 - a, 0.0, bisect, lambda g, y: y / g(1.0))

    assert_close(jax.grad(cube_root)(8.0), 1 / 12)
    assert_close(jax.vmap(jax.hessian(cube_root))(np.array([8.0])), np.array([-1 / 144]))


def test_custom_linear_solve(x64):
    def iterate(matvec, b):
        return lax.stop_gradient(lax.fori_loop(0, 60, lambda _, x: x + b - matvec(x), b))

    def solve(a, b):
        return lax.custom_linear_solve(lambda x: a @ x, b, iterate, iterate)

    a, b = np.eye(3) + data(3, 3, dtype="float64") / 8, data(2, 3, dtype="float64")
    assert_close(jax.vmap(solve, (None, 0))(a, b), np.linalg.solve(a, b.T).T)
    check_grads(jax.jit(solve), (a, b[0]), 2)


def test_disable_jit_runs_loops_in_python():
    seen = []
    with jax.disable_jit():
        lax.scan(lambda c, x: (seen.append(int(x)) or c, x), 0, jnp.arange(2))
        lax.while_loop(lambda i: i < 4, lambda i: seen.append(int(i)) or i + 1, 2)
        lax.cond(True, lambda: seen.append(4), lambda: seen.append(None))
    assert seen == [0, 1, 2, 3, 4]


def test_unused_parts_of_loops_are_removed():
    def run(x):
        carry, _ = lax.scan(lambda c, _: ((c[0] + 1, jnp.sin(c[1])), jnp.tanh(c[0])), (x, x), length=3)
        return lax.while_loop(lambda c: c[0] < 9, lambda c: (c[0] * 2, jnp.exp(c[1])), carry)[0]

    text = jax.jit(run).lower(1.0).as_text()
    assert not any(name in text for name in ("sine", "tanh", "exponential"))


H = {"h": np.zeros((8, 16))}
MISTAKES = [
    (
        lambda: lax.scan(lambda carry, _: ({"h": jnp.tile(carry["h"], 2)}, None), H, length=2),
        TypeError,
        r"carry\['h'\] goes in as float32\[8,16\] but comes out as float32\[8,32\].\n.*test_control_flow.py",
    ),
    (lambda: lax.scan(lambda c, _: ({"g": c["h"]}, None), H, length=2), TypeError, r"keys \['h'\].*keys \['g'\]"),
    (lambda: lax.scan(lambda c, _: c, 0.0, length=2), TypeError, "must return a pair"),
    (
        lambda: lax.scan(lambda c, x: (c, x), 0, (np.ones(2), np.ones(3))),
        ValueError,
        r"2 from xs\[0\] and 3 from xs\[1\]",
    ),
    (lambda: lax.scan(lambda c, x: (c, x), 0), ValueError, "length="),
    (lambda: lax.while_loop(lambda x: x < 1, lambda x: x, np.ones(2)), TypeError, r"boolean scalar, not bool\[2\]"),
    (
        lambda: lax.while_loop(lambda n: n < 1, lambda n: n / 2, np.int32(4)),
        TypeError,
        r"n goes in as int32\[\] but comes out as float32",
    ),
    (
        lambda: lax.cond(True, lambda: {"a": 1}, lambda: {"a": 1.0}),
        TypeError,
        r"result\['a'\] is float32\[\] from false_fun but int32\[\] from true_fun",
    ),
    (lambda: lax.cond(np.ones(2) > 0, lambda: 1, lambda: 2), TypeError, "jnp.where"),
    (lambda: lax.cond(True, 1, 2), TypeError, "must be a function"),
    (lambda: lax.switch(0.5, [lambda: 1]), TypeError, "integer scalar"),
    (lambda: lax.fori_loop(np.int8(0), np.int32(3), lambda i, x: x, 0), TypeError, "one dtype"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_carry_that_never_changes_is_neither_saved_nor_batched():
    def run(w, x):
        return lax.scan(lambda c, _: ((c[0], c[0] @ c[1]), None), (w, x), length=7)[0][1]

    residuals = jax.tree.leaves(jax.vjp(run, data(4, 4), data(4))[1])
    assert sorted(x.shape for x in residuals) == [(4, 4), (7, 4)]
    count_up = jax.vmap(
        lambda n: lax.while_loop(lambda c: c[1] < 5, lambda c: (c[0], c[1] + c[0]), (2, n)), 0, (None, 0)
    )
    assert_close(count_up(np.arange(2)), (2, np.array([6, 5])))


@pytest.mark.parametrize("pred, expected", [(True, 2.0), (False, -5.0)])
def test_cond_with_an_operand_for_each_branch(pred, expected):
    assert jax.jit(lambda p: lax.cond(p, 1.0, lambda x: x + 1, (5.0,), lambda y: -y[0]))(pred) == expected


def test_what_every_branch_hands_on_stays_unbatched():
    def step(x, table):
        return lax.cond(x < 1, lambda: (x * 2, table), lambda: (x * 3, table))

    table = jnp.ones(5)
    scaled, same = jax.vmap(step, (0, None), (0, None))(jnp.arange(3), table)
    assert scaled.tolist() == [0, 3, 6] and same.tolist() == table.tolist()
