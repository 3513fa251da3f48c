import inspect
import re
from functools import partial

import numpy as np
import pytest
from support import run_python

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax, random
from mini_jax.errors import KeyReuseError
from mini_jax.random import normal, split, uniform


@pytest.fixture(autouse=True)
def checking():
    with jax.debug_key_reuse(True):
        yield


def drawing_step(key, _):
    key, own = split(key)
    return key, normal(own)


def in_a_loop(body, init=0.0):
    return lax.while_loop(lambda state: state[0] < 2, lambda state: (state[0] + 1, body(state[1])), (0, init))[1]


def with_keys(fun):
    return lambda k: fun(split(k, 3))


def with_index(fun):
    return lambda k: jax.jit(lambda ks, x: fun(ks, jnp.argmax(x)))(split(k, 3), jnp.arange(2.0))


@jax.custom_jvp
def noisy(x, key):
    return x * normal(key)


noisy.defjvp(lambda primals, tangents: (noisy(*primals), tangents[0] * normal(random.clone(primals[1]))))


def returns_used(k):
    first, second = split(k)
    return normal(first), first, second


def chooses(k, x):
    return lax.cond(x > 0, normal, uniform, k)


def on_four_devices(k):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(lambda ks: normal(ks[0], (1,)), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))(k)


REUSES = {
    "two draws": lambda k: normal(k) + uniform(k),
    "a draw after a split": lambda k: (split(k), normal(k)),
    "a split after a draw": lambda k: (normal(k), split(k)),
    "one element": with_keys(lambda ks: normal(ks[1]) + normal(ks[-2])),
    "overlapping slices": with_keys(lambda ks: jax.vmap(normal)(ks[:2]) + jax.vmap(normal)(ks[1:])),
    "unpacked": with_keys(lambda ks: normal([*ks][2]) + normal(ks[2])),
    "gathered": with_keys(lambda ks: jax.vmap(normal)(ks[np.array([2, 0])]) + normal(ks[0])),
    "rolled": with_keys(lambda ks: normal(jnp.roll(ks, 1)[0]) + normal(ks[2])),
    "reshaped": lambda k: normal(k.reshape(1)[0]) + normal(k.reshape(())),
    "moved": lambda k: normal(jax.device_put(k, jax.devices()[0])) + normal(k.copy()),
    "stacked twice": lambda k: jax.vmap(normal)(jnp.stack([k, k])),
    "one traced index": with_index(lambda ks, i: normal(ks[i]) + uniform(ks[i])),
    "two calls": lambda k: jax.jit(normal)(k) + jax.jit(normal)(k),
    "two arguments": lambda k: jax.jit(lambda a, b: normal(a) + normal(b))(k, k),
    "closed over": lambda k: jax.jit(lambda: normal(k))() + normal(k),
    "passed through": lambda k: normal(jax.jit(lambda k: k)(k)) + normal(k),
    "returned twice": lambda k: sum(map(normal, jax.jit(lambda k: (split(k)[0],) * 2)(k))),
    "returned used": lambda k: normal(jax.jit(returns_used)(k)[1]),
    "an inline call": lambda k: jax.jit(normal, inline=True)(k) + normal(k),
    "a scan's constant": lambda k: lax.scan(lambda c, _: (c, normal(k)), 0, length=2),
    "a scan's carry": lambda k: lax.scan(lambda k, _: (k, normal(k)), k, length=5),
    "a swapped carry": with_keys(lambda ks: lax.scan(lambda c, _: (c[::-1], normal(c[0])), (ks[0], ks[1]), length=9)),
    "a scan's rows": with_keys(lambda ks: lax.map(normal, ks) + normal(ks[2])),
    "a scan's start": lambda k: lax.scan(drawing_step, k, length=5)[1] + normal(k),
    "a differentiated scan": lambda k: jax.grad(lambda x: lax.fori_loop(0, 3, lambda i, y: y * normal(k), x))(1.0),
    "a while's constant": lambda k: in_a_loop(lambda x: x + normal(k)),
    "a while's carry": lambda k: in_a_loop(lambda c: (c[0], normal(c[0])), (k, 0.0)),
    "a while's test": lambda k: lax.while_loop(lambda x: x < normal(k), lambda x: x + 1, 0.0),
    "inside a branch": lambda k: lax.cond(True, lambda k: normal(k) + normal(k), lambda k: 0.0, k),
    "after a branch": lambda k: lax.cond(True, normal, lambda k: 0.0, k) + normal(k),
    "inside vmap": with_keys(jax.vmap(lambda k: normal(k) + normal(k))),
    "after vmap": with_keys(lambda ks: jax.vmap(jax.jit(normal))(ks) + normal(ks[1])),
    "after checkpoint": lambda k: jax.checkpoint(normal)(k) + normal(k),
    "after a custom rule": lambda k: noisy(1.0, k) + normal(k),
    "after shard_map": lambda k: (on_four_devices(ks := split(k, 4)), normal(ks[3])),
    "an initializer": lambda k: jax.nn.initializers.he_normal()(k, (2, 2)) + normal(k),
}

CORRECT = {
    "a clone": lambda k: normal(k) + normal(random.clone(k)) + normal(jax.jit(random.clone)(k)),
    "one seed": lambda k: normal(random.key(1)) + normal(random.key(1)),
    "fold_in": lambda k: normal(random.fold_in(k, 0)) + normal(k) + normal(random.fold_in(k, 1)),
    "key_data": lambda k: normal(k) + normal(random.wrap_key_data(random.key_data(k))) + (k == k),
    "raw keys": lambda k: normal(raw := random.key_data(k)) + normal(raw),
    "elements": with_keys(lambda ks: normal(ks[0]) + jax.vmap(normal)(ks[1:])),
    "an updated array": with_keys(lambda ks: jax.vmap(normal)(ks.at[0].set(split(ks[0])[1]))),
    "two traced indices": with_index(lambda ks, i: normal(ks[i]) + normal(ks[i + 1])),
    "returned unused": lambda k: normal(jax.jit(returns_used)(k)[2]),
    "only shapes": lambda k: (jax.eval_shape(normal, k).ndim, normal(k)),
    "a split carry": lambda k: normal(lax.scan(drawing_step, k, length=5)[0]),
    "one step": lambda k: lax.scan(lambda c, _: (c, normal(k)), 0, length=1),
    "no step": lambda k: (lax.scan(lambda c, _: (c, normal(k)), 0, length=0), normal(k)),
    "a folded constant": lambda k: lax.fori_loop(0, 4, lambda i, x: x + normal(random.fold_in(k, i)), 0.0),
    "an indexed constant": with_keys(lambda ks: lax.fori_loop(1, 3, lambda i, x: x + normal(ks[i]), normal(ks[0]))),
    "keys from a scan": lambda k: jax.vmap(normal)(lax.scan(lambda k, _: tuple(split(k)), k, length=4)[1]),
    "a split in a while": lambda k: normal(in_a_loop(lambda k: drawing_step(k, None)[0], k)),
    "both branches": lambda k: lax.cond(True, lambda: normal(k), lambda: uniform(k)),
    "one branch splits": lambda k: normal(lax.cond(True, lambda k: split(k)[0], lambda k: k, k)),
    "mapped branches": with_keys(lambda ks: jax.vmap(chooses)(ks, jnp.arange(3.0))),
    "mapped branches, one key": lambda k: jax.vmap(partial(chooses, k))(jnp.arange(3.0)),
    "a broadcast key": lambda k: jax.vmap(normal)(jnp.broadcast_to(k, (3,))),
    "an empty batch": lambda k: jax.vmap(normal)(split(k, 0)),
    "checkpoint": lambda k: jax.grad(jax.checkpoint(lambda x: jnp.sin(x * normal(k))))(1.0),
    "a differentiated while": lambda k: jax.grad(lambda x: in_a_loop(lambda c: (split(c[0])[0], c[1] ** 2), (k, x))[1])(
        1.0
    ),
    "a custom rule": lambda k: jax.grad(jax.jit(noisy))(1.0, k),
    "a Hessian": lambda k: jax.hessian(jax.jit(lambda x: jnp.exp(x * normal(k))))(2.0),
    "shard_map": lambda k: on_four_devices(split(k, 4)),
    "a ref": lambda k: jax.jit(lambda ref, k: ref.set(normal(k)))(jax.new_ref(0.0), k),
}


@pytest.mark.parametrize("fun", REUSES.values(), ids=REUSES)
@pytest.mark.parametrize("how", [lambda fun: fun, jax.jit], ids=["eager", "jit"])
def test_a_second_use_is_an_error(fun, how):
    with pytest.raises(KeyReuseError, match="used twice"):
        how(fun)(random.key(0))


@pytest.mark.parametrize("fun", CORRECT.values(), ids=CORRECT)
def test_correct_programs_pass(fun, scale):
    jax.make_jaxpr(lambda k: jax.jit(fun)(k))(random.key(0))  # The call is checked, but not compiled.
    checked = fun(random.key(0))
    if scale(False, True):
        with jax.debug_key_reuse(False):
            jax.tree.map(np.testing.assert_array_equal, checked, fun(random.key(0)))


def test_the_error_names_both_lines_and_the_calls():
    @jax.jit
    def draw(key):
        return normal(key)

    key, start = random.key(0), inspect.currentframe().f_lineno
    draw(key)
    with pytest.raises(KeyReuseError) as caught:
        uniform(key)
    lines = [int(line) - start for line in re.findall(r"test_key_reuse.py:(\d+)", str(caught.value))]
    assert lines == [-2, 1, 3] and "return normal(key)" in str(caught.value)


def test_warm_and_compiled_calls_count():
    draw = jax.jit(normal)
    for call in (draw, draw.lower(random.key(0)).compile()):
        keys = split(random.key(0), 3)
        assert len({float(call(key)) for key in keys}) == 3
        with pytest.raises(KeyReuseError):
            call(keys[1])


def test_a_key_from_before_the_option_is_followed():
    with jax.debug_key_reuse(False):
        normal(key := random.key(0))
    jax.jit(lambda: normal(key))()
    with pytest.raises(KeyReuseError):
        normal(key)


def test_every_sampler_is_one_use():
    values = {"minval": 0, "maxval": 5, "n": 3, "d": 2, "lower": 0.0, "left": 0.0, "mode": 0.25, "cov": np.eye(2)}
    vectors = {"alpha", "logits", "x"}
    special = {"choice": [3], "multivariate_normal": [np.zeros(2), np.eye(2)], "multinomial": [3.0, np.ones(2) / 2]}
    makers = {"PRNGKey", "clone", "fold_in", "key", "key_data", "key_dtype", "key_impl", "wrap_key_data"}
    samplers = [name for name, x in vars(random).items() if inspect.isfunction(x) and name not in makers]
    assert len(samplers) > 35
    for name in samplers:
        sampler = getattr(random, name)
        needed = [p.name for p in inspect.signature(sampler).parameters.values() if p.default is p.empty][1:]
        args = special.get(name) or [
            values.get(p, np.ones(2) if p in vectors else () if p == "shape" else 0.5) for p in needed
        ]
        if name == "randint":
            args = [(), 0, 5]
        once = jax.jit(lambda k, sampler=sampler, args=args: sampler(k, *args))
        jax.make_jaxpr(lambda k, once=once: once(k))(random.key(0))
        with pytest.raises(KeyReuseError):
            jax.jit(lambda k, once=once: (once(k), once(k)))(random.key(0))


def test_the_program_is_the_same_with_and_without_the_option():
    def text():
        return jax.jit(lambda k: lax.scan(drawing_step, k, length=3)[1]).lower(random.key(0)).as_text()

    checked = text()
    with jax.debug_key_reuse(False):
        assert text() == checked
        assert "use_keys" not in str(jax.make_jaxpr(normal)(random.key(0)))


def test_the_environment_variable():
    code = "import mini_jax as jax; key = jax.random.key(0); jax.random.split(key); jax.random.split(key)"
    assert "KeyReuseError" in run_python(code=code, JAX_DEBUG_KEY_REUSE="1").stderr
