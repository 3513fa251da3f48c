import pickle
import types

import numpy as np
import pytest
from support import marked_line

import mini_jax as mj
import mini_jax.numpy as jnp
from mini_jax import lax


def call(f, *args, **kwargs):
    return f(*args, **kwargs)  # here


def with_x64(f, *args):
    with mj.enable_x64():
        return call(f, *args)


ONES = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (lambda f: call(f, {"w": ONES[:2]}, 1.0, "a"), "params['w'] was float32[3] and is now float32[2]"),
        (
            lambda f: call(f, {"w": ONES}, 1, "a"),
            "rate was float32[] (weakly typed, like a Python scalar) and is now int32",
        ),
        (lambda f: call(f, {"w": ONES}, ONES[0], "a"), "like a Python scalar) and is now float32[]."),
        (lambda f: call(f, {"w": ONES, "b": 1}, 1.0, "a"), "structure of the argument params changed"),
        (lambda f: call(f, {"w": ONES}, 1.0, "b"), "static argument mode was 'a' and is now 'b'"),
        (lambda f: call(f, {"w": ONES}, 1.0, object()), "equals only itself"),
        (lambda f: call(f, {"w": ONES}, rate=1.0, mode="a"), "1 by position and ['rate'] by name"),
        (lambda f: with_x64(f, {"w": ONES}, 1.0, "a"), "jax_enable_x64 was False and is now True"),
        (lambda f: call(f, {"w": mj.device_put(ONES, mj.devices()[1])}, 1.0, "a"), "Its devices were"),
    ],
)
def test_a_miss_names_what_changed(caplog, second, reason):
    f = mj.jit(lambda params, rate, mode: params["w"] * rate, static_argnames="mode")
    f({"w": ONES}, 1.0, "a")
    with mj.explain_cache_misses(True):
        f({"w": ONES}, 2.0, "a")
        assert not caplog.messages
        second(f)
    (text,) = caplog.messages
    assert reason in text and marked_line(call) in text


def test_a_function_that_is_made_again(caplog):
    with mj.explain_cache_misses(True):
        for _ in range(2):
            mj.jit(mj.grad(lambda x: lax.fori_loop(0, 2, lambda i, y: jnp.sin(y), x)))(1.0)
    first, second = caplog.messages
    assert "first call" in first and "this is a new one" in second


def test_log_compiles(caplog):
    @mj.jit
    def double(x):
        return 2 * x

    with mj.log_compiles(True):
        call(double, ONES), call(double, ONES)
    double(1)
    (text,) = caplog.messages
    assert "Compiling jit_double for (float32[3])" in text and marked_line(call) in text


def test_no_tracing():
    f = mj.jit(lambda x: x + 1)
    f(ONES)
    with mj.no_tracing(True):
        assert f(ONES).tolist() == [2, 2, 2]
        with pytest.raises(
            RuntimeError, match=r"no_tracing(.|\n)*x was float32\[3\] and is now float32\[2\]"
        ) as caught:
            call(f, ONES[:2])
        with pytest.raises(RuntimeError, match="no_tracing"):
            mj.make_jaxpr(lambda x: x)(1)
    assert marked_line(call) in str(caught.value) and f(ONES[:2]).shape == (2,)


ADD_ONES = mj.jit(lambda x: x + ONES)


def as_if_on_a_gpu():
    x = ADD_ONES(1.0)
    x._placement = types.SimpleNamespace(device=types.SimpleNamespace(platform="gpu"), on_host=False, mesh=None)
    return x


@pytest.mark.parametrize(
    ("direction", "is_explicit", "make", "transfer"),
    [
        ("host_to_device", False, lambda: ONES, ADD_ONES),
        ("host_to_device", False, lambda: 1.0, ADD_ONES),
        ("host_to_device", False, lambda: ONES, jnp.asarray),
        ("host_to_device", False, lambda: jnp.ones(3), lambda x: x + 1),
        ("host_to_device", True, lambda: ONES, mj.device_put),
        ("device_to_device", False, lambda: jnp.ones(3), mj.jit(jnp.sin, device=mj.devices()[1])),
        ("device_to_device", True, lambda: jnp.ones(3), lambda x: mj.device_put(x, mj.devices()[1])),
        ("device_to_host", False, as_if_on_a_gpu, np.asarray),
        ("device_to_host", False, as_if_on_a_gpu, pickle.dumps),
        ("device_to_host", True, as_if_on_a_gpu, mj.device_get),
    ],
)
def test_the_transfer_guard(caplog, direction, is_explicit, make, transfer):
    for guard in (mj.transfer_guard, getattr(mj, f"transfer_guard_{direction}")):
        for level in ("allow", "allow", "log", "log", "log_explicit", "disallow", "disallow_explicit"):
            x, applies = make(), level != "allow" and (level.endswith("explicit") or not is_explicit)
            caplog.clear()
            with guard(level):
                if applies and level.startswith("disallow"):
                    with pytest.raises(mj.errors.JaxRuntimeError, match=direction.replace("_", "-")) as caught:
                        call(transfer, x)
                    assert "test_explanations.py" in str(caught.value)
                else:
                    call(transfer, x)
                    assert len(caplog.messages) == applies


def test_the_transfer_guard_allows_what_stays_on_a_device():
    x = jnp.ones(3)
    with mj.transfer_guard("disallow"):
        assert mj.jit(lambda y: y + ONES + 1)(x * x).sum().item() == 9
        with mj.transfer_guard_host_to_device("allow"):
            assert ADD_ONES(ONES).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="'disallow'"):
        mj.config.update("jax_transfer_guard", "forbid")
