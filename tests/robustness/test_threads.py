"""Threads do not see each other's state, and an error leaves none behind."""

import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax._base import config, context
from mini_jax.sharding import Mesh
from mini_jax.sharding import PartitionSpec as P


@pytest.fixture
def restless():
    """Makes Python switch threads as often as it can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_eight_threads_with_their_own_options(restless):
    @jax.jit
    def shared(x):
        total = lax.scan(lambda carry, item: (carry + jnp.sin(item), None), 0.0, x)[0]
        return total + jax.config.jax_random_seed_offset, jnp.ones(())

    start, failures = threading.Barrier(8), []

    def work(number):
        wide, device = number % 2, jax.devices()[number // 4]
        with (
            jax.enable_x64(wide),
            jax.default_device(device),
            jax.disable_jit(number == 2),
            jax.numpy_rank_promotion("raise" if number == 5 else "allow"),
            config.random_seed_offset(number // 2),
        ):
            start.wait()
            own = jax.jit(jax.vmap(lambda y: lax.psum(y, str(number)), axis_name=str(number)))
            for step in range(12):
                x = np.linspace(number, step, 3)
                (total, one), slopes = jax.value_and_grad(shared, has_aux=True)(x)
                for result in (total, one, slopes, *shared(x)):
                    assert (result.dtype, result.device) == ("float64" if wide else "float32", device)
                want = np.sin(x).sum() + number // 2
                assert_close([total, shared(x)[0], slopes, own(x)], [want, want, np.cos(x), np.full(3, x.sum())])
                assert_close(jax.nn.softmax(x), np.exp(x) / np.exp(x).sum())
                try:
                    jnp.ones((2, 3)) + x
                except ValueError:
                    failures.append(number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert failures == [5] * 12


def test_threads_share_one_array_and_its_first_upload(restless):
    double, arrays = jax.jit(lambda x: 2 * x), [jnp.full(3, float(i)) for i in range(300)]
    with ThreadPoolExecutor(8) as pool:
        for sums in pool.map(lambda _: [float((double(x) + x)[0]) for x in arrays], range(8)):
            assert sums == list(range(0, 900, 3))


def test_a_thread_started_while_tracing_is_eager():
    def fun(x):
        with ThreadPoolExecutor(1) as pool:
            return x * pool.submit(lambda: int(jax.jit(jnp.sum)(jnp.arange(4)))).result()

    assert jax.jit(jax.grad(fun))(1.0) == 6


def with_jvp(f):
    custom = jax.custom_jvp(lambda x: x)
    custom.defjvp(lambda primals, tangents: (primals[0], f(primals[0]) * tangents[0]))
    return jax.grad(custom)


def with_vjp(f):
    custom = jax.custom_vjp(lambda x: x)
    custom.defvjp(lambda x: (x, x), lambda x, cotangent: (f(x) * cotangent,))
    return jax.grad(custom)


def on_mesh(f):
    mesh = Mesh(np.array(jax.devices()[:2]), ("i",))
    return jax.shard_map(f, mesh=mesh, in_specs=P(), out_specs=P())


TRANSFORMATIONS = {
    "eager": lambda f: lambda x: jax.nn.softmax(jnp.stack([f(x), x]).cumsum())[0],
    "jit": jax.jit,
    "grad": jax.grad,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "hessian": jax.hessian,
    "vmap": lambda f: lambda x: jax.vmap(f, axis_name="i")(jnp.stack([x, x]))[0],
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0]),
    "while_loop": lambda f: lambda x: lax.while_loop(lambda c: c > 0.95, f, x),
    "cond": lambda f: lambda x: lax.cond(x > 0, f, jnp.cos, x),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "named_call": lambda f: jax.jit(jax.named_call(f, name="scope")),
    "shard_map": on_mesh,
}


def ambient():
    names = [name for name in dir(context.state) if not name.startswith("_")]
    return [getattr(context.state, name) for name in names], context.TRACING.value, context.cache_key()


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_in_the_users_function_leaves_nothing_behind(error):
    def fail(x):
        raise error

    before = ambient()
    for outer, inner in itertools.product(TRANSFORMATIONS.values(), repeat=2):
        if outer is not on_mesh or inner is not on_mesh:
            with pytest.raises(error):
                outer(inner(fail))(jnp.float32(1))
            assert ambient() == before


@contextlib.contextmanager
def interrupted_at(step):
    """Presses Ctrl-C at one of the places where Python looks for signals: as a function of ours starts or resumes."""
    counter = itertools.count()

    def watch(frame, event, argument):
        is_ours = "mini_jax" in frame.f_globals.get("__name__", "") or frame.f_code.co_name == "__exit__"
        if event == "call" and is_ours and next(counter) == step:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        yield counter
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Some land in finalizers.
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_an_interrupt_at_any_moment_leaves_nothing_behind(name, scale):
    def fresh():
        jax.clear_caches()
        return TRANSFORMATIONS[name](lambda x: jnp.sin(x))

    x, before = jnp.float32(1), ambient()
    want, fun = fresh()(x), fresh()
    with interrupted_at(-1) as counter:
        fun(x)
    steps = next(counter)
    for step in np.random.default_rng(0).permutation(steps)[: scale(25, 1500)].tolist():
        fun, kept = fresh(), None
        try:
            with interrupted_at(step):
                fun(x)
        except KeyboardInterrupt as error:
            kept = error  # A notebook keeps it too, and with it every frame.
        assert ambient() == before, kept
        assert fun(x) == want
