"""Memory stays bounded, and work grows in proportion to size. `make test-scale` runs these at full size."""

import gc
import itertools
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from support import assert_close, run_python

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax._backend import executable
from mini_jax._base import config

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
GROWTH = """
import resource, numpy as np, mini_jax as jax, mini_jax.numpy as jnp

def print_growth(step, count):
    def megabytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize() / 1e6

    for i in range(-3, 0):
        step(i)
    before = megabytes()
    for i in range(count):
        step(i)
    print(megabytes() - before)

x = jnp.ones(4)
"""

pytestmark = pytest.mark.usefixtures("stores_every_executable")


def growth(code, **env):
    """Returns the megabytes that each loop adds to a fresh process."""
    done = run_python(code=GROWTH + code, JAX_ENABLE_COMPILATION_CACHE=0, **env)
    assert done.returncode == 0, done.stderr
    return list(map(float, done.stdout.split()))


@on_linux
def test_short_lived_functions_give_their_memory_back(scale):
    count = scale(45, 300)
    (added,) = growth(f"print_growth(lambda i: jax.jit(lambda y: jnp.sin(y) * i)(x).block_until_ready(), {count})")
    assert added < 100 * count / 300


@on_linux
@pytest.mark.parametrize(
    ("call", "on_host"), [("x + 1", 1), ("x + x", 0), ("f(x)", 1), ("f(np.ones(4)), float(f(1.0))", 1)]
)
def test_warm_calls_add_no_memory(call, on_host, scale):
    count = scale(40_000, 10**6)
    code = f"f = jax.jit(lambda y: y + 1)\nprint_growth(lambda i: ({call}), {count})"
    (added,) = growth(code, JAX_EAGER_ON_HOST=on_host)
    assert added < max(1, 10 * count / 10**6)


def test_a_dropped_function_frees_its_executable_and_constants(monkeypatch):
    made, compile_program = [], executable.Executable.__init__
    monkeypatch.setattr(
        executable.Executable, "__init__", lambda self, *a: made.append(weakref.ref(self)) or compile_program(self, *a)
    )
    table = jnp.asarray(np.ones(20_000, "float32"))
    fun = jax.jit(jax.grad(lambda x, table=table: lax.scan(lambda c, _: (c * table[0], None), x, length=2)[0]))
    assert fun(1.0) == fun(1.0) == 1
    made.append(weakref.ref(table))
    del fun, table
    gc.collect()
    assert len(made) > 1 and not any(reference() is not None for reference in made)


def test_many_shapes_reach_bounded_caches(scale):
    fun, programs = jax.jit(lambda x: x), weakref.WeakSet()
    for size in range(1, scale(700, 3000)):
        programs.add(fun.trace(x := np.zeros(size, "float32")).jaxpr)
        if scale(size < 10, True):
            assert fun(x).shape == (size,)
    gc.collect()
    assert len(programs) <= 512 and fun._cache_size() <= 1024


def test_many_shapes_on_the_host_reach_bounded_caches(scale):
    def types_alive_after(sizes):
        for size in sizes:
            jnp.exp(jnp.zeros((size, 1)))  # Not a type that another test has left in a cache.
        gc.collect()
        return len(jax._core.types._interned)

    with config.eager_on_host(True):
        assert types_alive_after(range(1, 4200)) + 50 > types_alive_after(range(4200, scale(5000, 16_000)))


def cost(work):
    """Returns how many functions the work calls, Python's and C's, and its peak of Python memory."""
    calls = itertools.count()
    tracemalloc.start()
    sys.setprofile(lambda *event: next(calls))
    try:
        work()
        return np.array([next(calls), tracemalloc.get_traced_memory()[1]])
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


def chain(length):
    def fun(x):
        for _ in range(length):
            x = jnp.sin(x)
        return x

    return fun


def leaves(count):
    return {f"leaf {i}": jnp.ones(2) for i in range(count)}


def total(tree):
    return sum(leaf[0] for leaf in tree.values())


def through_scan(tree):
    return total(lax.scan(lambda carry, _: (jax.tree.map(jnp.sin, carry), None), tree, length=2)[0])


WORKS = {
    "lowering equations": (100_000, lambda n: jax.jit(chain(n)).lower(1.0).as_text()),
    "transforming equations": (100_000, lambda n: jax.jit(jax.vmap(jax.grad(chain(n)))).lower(np.ones(2)).as_text()),
    "printing equations": (100_000, lambda n: str(jax.make_jaxpr(chain(n))(1.0))),
    "eager gradient": (10_000, lambda n: jax.grad(chain(n))(1.0)),
    "leaves, eagerly": (10_000, lambda n: jax.vmap(total)(jax.tree.map(jnp.diag, jax.grad(total)(leaves(n))))),
    "leaves, donated": (10_000, lambda n: jax.jit(lambda tree: tree, donate_argnums=0).lower(leaves(n)).as_text()),
    "leaves in a scan": (10_000, lambda n: jax.jit(jax.grad(through_scan)).lower(leaves(n)).as_text()),
}


@pytest.mark.parametrize("name", WORKS)
def test_cost_is_in_proportion(name, scale):
    full, work = WORKS[name]
    size = scale(full // 100, full)
    work(4)
    assert (cost(lambda: work(size)) < 6 * cost(lambda: work(size // 4))).all()


def test_large_programs_give_right_results(scale):
    x, slope, steps = 1.0, 1.0, scale(1500, 10_000)
    for _ in range(steps):
        x, slope = np.sin(x), slope * np.cos(x)
    with jax.enable_x64():
        assert_close(jax.value_and_grad(chain(steps))(1.0), (x, slope))
    tree = leaves(scale(300, 10_000))
    assert_close(jax.jit(lambda tree: jax.tree.map(jnp.negative, tree))(tree), jax.tree.map(np.negative, tree))
