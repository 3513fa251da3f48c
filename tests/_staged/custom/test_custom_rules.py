import functools

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.custom_batching import custom_vmap, sequential_vmap
from mini_jax.custom_derivatives import SymbolicZero, linear_call


def tripled_by_jvp(scale):
    """`scale * x`, whose rule closes over `scale` and claims three times the true slope."""
    f = jax.custom_jvp(lambda x: scale * x)
    f.defjvp(lambda primals, tangents: (f(*primals), 3 * scale * tangents[0]))
    return f


def tripled_by_vjp(scale):
    f = jax.custom_vjp(lambda x: scale * x)
    f.defvjp(lambda x: (f(x), None), lambda _, ct: (3 * scale * ct,))
    return f


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x, s: lax.scan(lambda c, scale: (f(c, scale), None), x, jnp.reshape(s, 1))[0],
    "cond": lambda f: lambda x, s: lax.cond(x > 0, f, jnp.add, x, s),
    "vmap": lambda f: lambda x, s: jax.vmap(f, (None, 0))(x, jnp.stack([s, s])).mean(),
    "jit of vmap": lambda f: jax.jit(WRAPPERS["vmap"](f)),
    "vmap of jit": lambda f: WRAPPERS["vmap"](jax.jit(f)),
}


@pytest.mark.parametrize("make", [tripled_by_jvp, tripled_by_vjp])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_rules_and_closures_survive_every_wrapper(make, wrapper):
    f = WRAPPERS[wrapper](lambda x, scale: make(scale)(x))
    assert f(5.0, 2.0) == 10
    assert jax.grad(f)(5.0, 2.0) == jax.jacfwd(f)(5.0, 2.0) == 6
    # The rule says nothing about what is closed over, so the function's own derivative holds for that.
    assert jax.grad(f, (0, 1))(5.0, 2.0) == (6, 5)


def test_a_rule_alone_may_close_over_a_tracer():
    @jax.jit
    def clipped(x, limit):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -limit, limit),))
        return identity(x)

    assert_close(jax.grad(lambda x: (9 * jax.vmap(clipped, (None, 0))(x, np.float32([1, 2]))).sum())(1.0), 3)


def test_eager_rules_see_concrete_values():
    f = jax.custom_jvp(lambda x: x if x > 0 else -x)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * (2 if primals[0] > 0 else 7)))
    assert (jax.grad(f)(1.0), jax.grad(f)(-1.0)) == (2, 7)


def test_nondiff_arguments_defaults_and_keywords():
    @functools.partial(jax.custom_vjp, nondiff_argnames="apply")
    def f(apply, x, y=2.0):
        return apply(x) * y

    f.defvjp(lambda apply, x, y: (f(apply, x, y), y), lambda apply, y, ct: (apply(ct) * y, None))
    assert jax.grad(lambda x: f(jnp.negative, x=x))(5.0) == -2


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_symbolic_zeros_are_exact(wrap):
    seen = []
    f, g = jax.custom_jvp(lambda x, y: x * y), jax.custom_vjp(lambda x, y: (x * y, x + y))
    f.defjvp(lambda xs, ts: (seen.append([type(t) is SymbolicZero for t in ts]) or f(*xs), ts[1] * xs[0]), True)
    g.defvjp(
        lambda x, y: (seen.append([x.perturbed, y.perturbed]) or g(x.value, y.value), None),
        lambda _, cts: (seen.append([type(ct) is SymbolicZero for ct in cts]) or cts[0], None),
        symbolic_zeros=True,
    )
    jax.grad(wrap(f), 1)(2.0, 3.0)
    jax.grad(wrap(lambda x, y: g(x, y)[0]))(2.0, 3.0)
    # Staging also traces the rules with nothing zero, to find what they close over.
    assert [flags for flags in seen if flags[0] != flags[1]] == [[True, False], [True, False], [False, True]]


def test_integer_tangents_are_float0():
    f = jax.custom_jvp(lambda n, x: (n + 1, n * x))
    f.defjvp(lambda xs, ts: (f(*xs), (ts[0], xs[0] * ts[1])))
    by_n, by_x = jax.grad(lambda n, x: f(n, x)[1], (0, 1), allow_int=True)(3, 1.0)
    assert (by_n.dtype, by_x) == (jax.float0, 3)


def test_custom_gradient_and_closure_convert():
    @jax.custom_gradient
    def f(x, y):
        return x * y, lambda ct: (ct * y * 10, ct * x)

    def through_hoisting(scale):
        converted, hoisted = jax.closure_convert(lambda x: scale * x, 1.0)
        assert len(hoisted) == 1
        return converted(4.0, *hoisted)

    assert jax.jit(jax.grad(f, (0, 1)))(2.0, 3.0) == (30, 2)
    assert jax.grad(through_hoisting)(2.0) == 4


def test_fwd_and_bwd():
    forward, backward = jax.fwd_and_bwd(lambda x, y: x * y, argnums=1)
    value, residuals = forward(2.0, 3.0)
    assert (value, backward(residuals, 5.0)) == (6, 10)


def test_linear_call():
    def f(scale, x):
        return linear_call(lambda s, x: s * x, lambda s, ct: s * ct * 7, scale, x)

    assert (jax.jacfwd(f, 1)(2.0, 1.0), jax.jit(jax.grad(f, 1))(2.0, 1.0)) == (2, 14)


def test_custom_vmap():
    f = custom_vmap(jnp.sin)
    f.def_vmap(lambda size, batched, xs: (jnp.cos(xs), True))
    xs = data(3)
    assert_close([f(xs), jax.jit(jax.vmap(f))(xs)], [np.sin(xs), np.cos(xs)])
    assert_close(jax.vmap(lambda x: jax.jvp(f, (x,), (1.0,)))(xs), [np.cos(xs), -np.sin(xs)])
    assert_close(jax.grad(f)(xs[0]), np.cos(xs[0]))
    assert_close(jax.vmap(jax.vmap(sequential_vmap(jnp.sum)))(data(2, 3, 4)), data(2, 3, 4).sum(2))


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda _, ct: ct, TypeError, "a tuple with a cotangent for each of the 1"),
        (lambda _, ct: ({"b": ct},), TypeError, r"at p, the cotangent has a dict with the keys \['b'\]"),
        (lambda _, ct: ({"w": ct},), ValueError, r"p\['w'\] is float32\[\], but must be float32\[2\]"),
    ],
)
def test_a_wrong_backward_rule_is_named_with_its_forward_line(backward, error, message):
    f = jax.custom_vjp(lambda p: p["w"].sum())
    f.defvjp(lambda p: (f(p), None), backward)
    with pytest.raises(error, match=message) as caught:
        jax.grad(lambda p: f(p))({"w": jnp.ones(2)})
    assert any("backward pass" in note and "test_custom_rules.py" in note for note in caught.value.__notes__)


def test_forward_mode_needs_a_linear_backward_rule():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, ct: (jnp.tanh(ct),))
    with pytest.raises(TypeError, match="linear in its cotangent"):
        jax.jvp(f, (1.0,), (1.0,))


def test_python_scalars_among_residuals_stay_python_scalars():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, (True, 3)), lambda saved, ct: (ct * len(range(saved[1])) if saved[0] is True else None,))
    assert jax.grad(jax.jit(f))(1.0) == 3


def test_a_backward_rule_runs_even_if_a_later_one_gives_it_nothing():
    """Flax keeps fp8 statistics so: the rule returns the new state in place of a gradient."""
    record = jax.custom_vjp(lambda x, state: x)
    record.defvjp(lambda x, state: (x, x), lambda x, cotangent: (None, x))
    block = jax.custom_vjp(lambda x: x)
    block.defvjp(lambda x: (x, None), lambda _, cotangent: (None,))
    slope = jax.grad(lambda state: block(2 * record(3.0, state)))
    assert slope(0.0) == jax.jit(slope)(0.0) == 3
