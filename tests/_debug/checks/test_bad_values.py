import cProfile
import inspect

import numpy as np
import pytest
from support import marked_line

import mini_jax as mj
import mini_jax.numpy as jnp
from mini_jax import lax, nn
from mini_jax.scipy import special, stats


def message(fun, *args, option=mj.debug_nans):
    with option(True), pytest.raises(FloatingPointError) as caught:
        fun(*args)
    return str(caught.value)


def shifted_log(x):
    y = x - 2
    z = jnp.log(y)  # here
    return jnp.sum(z * 3)


with_rule = mj.custom_jvp(shifted_log)
with_rule.defjvps(lambda t, y, x: t.sum())
X = np.array([4.0, 3.0, 1.0, 0.5], np.float32)
MESH = mj.sharding.Mesh(mj.devices()[:2], "d")
CALLERS = {
    "eager": (shifted_log, "element [2]"),
    "jit": (mj.jit(shifted_log), "element [2]"),
    "jit of jit": (mj.jit(lambda x: mj.jit(shifted_log)(x) + 1), "element [2]"),
    "donation": (lambda x: mj.jit(shifted_log, donate_argnums=0)(jnp.asarray(x)), "element [2]"),
    "compiled": (lambda x: mj.jit(shifted_log).lower(x).compile()(x), "element [2]"),
    "vmap": (mj.vmap(shifted_log), "element [2]"),
    "jit of vmap": (mj.jit(mj.vmap(shifted_log)), "element [2]"),
    "grad": (mj.grad(shifted_log), "element [2]"),
    "jit of value_and_grad": (mj.jit(mj.value_and_grad(shifted_log)), "element [2]"),
    "checkpoint": (mj.jit(mj.checkpoint(shifted_log)), "element [2]"),
    "custom_jvp": (mj.jit(with_rule), "element [2]"),
    "cond": (lambda x: lax.cond(x[0] > 0, shifted_log, jnp.sum, x), "element [2]"),
    "scan": (lambda x: lax.scan(lambda c, y: (c + shifted_log(y), c), 0.0, x), "step 2 of a scan"),
    "reversed scan": (lambda x: lax.scan(lambda c, y: (c, shifted_log(y)), 0, x[:3], reverse=True), "step 2 of a scan"),
    "while_loop": (
        mj.jit(lambda x: lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1.5, shifted_log(c[0])), (x[0], x[0]))),
        "step 2 of a while_loop",
    ),
    "shard_map": (
        mj.shard_map(lambda x: shifted_log(x)[None], mesh=MESH, in_specs=mj.P("d"), out_specs=mj.P("d")),
        "shard 1 of a shard_map",
    ),
    "sharded jit": (mj.jit(shifted_log, in_shardings=mj.NamedSharding(MESH, mj.P("d"))), "element [2]"),
}


@pytest.mark.parametrize("name", CALLERS)
def test_a_nan_names_its_operation_line_and_operand(name):
    fun, position = CALLERS[name]
    text = message(fun, X)
    assert "(nan) encountered in log" in text and "with -1.0" in text and position in text
    assert marked_line(shifted_log) in text and "z = jnp.log(y)" in text


@pytest.mark.parametrize("wrap", [lambda f: f, mj.jit])
def test_an_infinity(wrap):
    text = message(wrap(shifted_log), np.float32(2), option=mj.debug_infs)
    assert "(inf) encountered in log" in text and marked_line(shifted_log) in text
    with mj.debug_nans(True):
        assert wrap(shifted_log)(np.float32(2)) == -np.inf


def length(x):
    squares = jnp.sum(x * x)  # here
    return jnp.sqrt(squares)


@pytest.mark.parametrize("fun", [mj.grad(length), mj.jit(mj.grad(length)), mj.grad(mj.jit(length))])
def test_the_backward_pass_names_the_forward_line(fun):
    text = message(fun, jnp.zeros(3))
    assert "backward pass" in text and marked_line(length) in text and "inf" in text


def test_the_backward_pass_of_a_while_loop_counts_from_the_end():
    def total(w):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + length(w * c[0])), (0.0, 0.0))[1]

    text = message(mj.grad(total), 1.0)
    assert marked_line(length) in text and "step 2 from the end of a while_loop" in text


def test_the_blame_goes_to_the_nan_that_comes_out():
    @mj.jit
    def f(x):
        unsafe = jnp.log(x)
        root = jnp.sqrt(x + 2)  # here
        return jnp.where(x > 0, unsafe, root)

    text = message(f, np.array([-1.0, 1.0, -5.0]))
    assert "in sqrt, in element [2]" in text and marked_line(f) in text
    with mj.debug_nans(True):
        np.testing.assert_allclose(f(np.array([-1.0, 1.0])), [1, 0])


@pytest.mark.parametrize(
    "fun",
    [
        jnp.sinc,
        lambda x: special.xlogy(x, x),
        lambda x: special.entr(x),
        lambda x: stats.gamma.pdf(x - 1, 2.0),
        lambda x: nn.softmax(x, where=x > 0),
        lambda x: jnp.power(x, 2.0),
    ],
)
def test_what_a_library_function_discards_does_not_count(fun):
    x = jnp.array([0.0, 2.0])
    for each in (fun, mj.jit(fun), mj.vmap(lambda y: fun(y[None]))):
        expected = each(x)
        with mj.debug_nans(True), mj.debug_infs(True):
            np.testing.assert_array_equal(each(x), expected)


def public_functions():
    distributions = [each for each in vars(stats).values() if inspect.ismodule(each) and "._" not in each.__name__]
    for module in (jnp, jnp.linalg, jnp.fft, nn, special, lax, *distributions):
        for name in sorted(getattr(module, "__all__", dir(module))):
            if (
                name[0] != "_"
                and inspect.isfunction(fun := getattr(module, name))
                and fun.__module__.startswith("mini_jax")
            ):
                required = [
                    p for p in inspect.signature(fun).parameters.values() if p.default is p.empty and p.kind < 2
                ]
                if 0 < len(required) < 4 and not name.startswith(("save", "load", "from")):
                    yield f"{module.__name__}.{name}", fun, len(required)


def test_no_function_raises_for_a_value_that_it_does_not_return(scale):
    operands, raising = [jnp.zeros(3), jnp.array([-1.0, 0.0, 1.0]), jnp.diag(jnp.array([0.0, 1.0, 2.0]))], set()
    for name, fun, count in list(public_functions())[:: scale(9, 1)]:
        for x in operands:
            try:
                result = mj.tree.leaves(fun(*[x] * count))
            except Exception:  # These are not its arguments.
                continue
            if all(np.isfinite(y).all() for y in result if isinstance(y, mj.Array)):
                try:
                    with mj.debug_nans(True), mj.debug_infs(True):
                        fun(*[x] * count)
                except FloatingPointError:
                    raising.add(name)
    assert sorted(raising) == []


def test_residuals_that_the_gradient_discards_do_not_count():
    f = mj.jit(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum())
    with mj.debug_nans(True):
        np.testing.assert_allclose(mj.grad(f)(jnp.array([-1.0, 4.0])), [0, 0.25])
        assert mj.vjp(f, jnp.array([-1.0, 4.0]))[0] == 2


def test_a_nan_that_was_passed_in_is_said_to_be():
    assert "held such a value already" in message(mj.jit(lambda x: x * 3), np.nan)
    assert "arguments and constants" in message(mj.jit(lambda x: x), np.nan)
    with mj.debug_nans(True):
        assert jnp.nansum(jnp.array([1.0, np.nan])) == 1


def test_callbacks_run_once():
    for call in (lambda f, x: mj.debug.callback(f, x), lambda f, x: mj.experimental.io_callback(f, None, x)):
        seen = []
        text = message(mj.jit(lambda x, call=call, seen=seen: (call(seen.append, x), shifted_log(x))), X)
        mj.effects_barrier()
        assert len(seen) == 1 and marked_line(shifted_log) in text


def test_a_nan_that_is_written_to_a_ref():
    @mj.jit
    def store(ref, x):
        ref[...] = shifted_log(x)

    assert marked_line(shifted_log) in message(store, mj.new_ref(jnp.zeros(())), X)


def test_a_function_that_is_already_compiled_and_a_running_profiler():
    f = mj.jit(shifted_log)
    assert np.isnan(f(X)) and np.isnan(f(X))
    with cProfile.Profile(), mj.debug_nans(True), pytest.raises(FloatingPointError, match="in log"):
        f(X)
    assert np.isnan(f(X))


def test_the_program_is_the_same_with_the_options_on():
    plain = mj.jit(shifted_log).lower(X).as_text()
    with mj.debug_nans(True), mj.debug_infs(True):
        assert mj.jit(shifted_log).lower(X).as_text() == plain
