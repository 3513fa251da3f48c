import collections
import copy
import dataclasses
import functools
import gc
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax._staged.jit import fast_path

Point = collections.namedtuple("Point", "x y")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    label: str = jax.tree.static(default="")


@pytest.fixture
def python_calls(monkeypatch):
    """Gets an entry whenever a call has to go through Python."""
    calls, offer = [], fast_path.offer
    monkeypatch.setattr(fast_path, "offer", lambda *args: calls.append(args) or offer(*args))
    return calls


ARGUMENTS = {
    "array": lambda: jnp.arange(3.0),
    "large array": lambda: jnp.ones(20_000),
    "numpy": lambda: np.arange(3.0),
    "numpy scalar": lambda: np.float16(2),
    "python scalars": lambda: (1, 2.0, 3j, True),
    "empty": lambda: jnp.zeros((0, 2)),
    "bfloat16": lambda: jnp.ones(2, jnp.bfloat16),
    "containers": lambda: {"a": [Point(jnp.ones(2), None)], "b": Layer(1.0, "x"), "c": collections.OrderedDict(z=1)},
}


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("make", ARGUMENTS.values(), ids=ARGUMENTS)
def test_repeated_calls_stay_in_the_dispatcher(make, wide, python_calls):
    if wide and "jax._src" in sys.modules:  # jaxlib imports it, if it is installed, to list a buffer's shards.
        pytest.skip("the real JAX decides how wide the dispatcher's scalars are")
    table = jnp.arange(500.0)
    f = jax.jit(lambda tree, unused: (tree, table.sum()))
    with jax.enable_x64(wide):
        expected = jax.tree.map(jnp.asarray, make())
        for _ in range(3):
            result, total = f(make(), jnp.ones(1))
            assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, expected)
            assert_close([result, total], [expected, 124750])
    assert len(python_calls) == 1


def test_what_makes_a_new_trace():
    traces = []
    f = jax.jit(lambda x, n=0: traces.append(x.aval) or x, static_argnames="n")
    key = jax.random.key(0)
    for _ in range(2):
        f(1.0), f(2.0), f(np.float32(1)), f(jnp.ones(2)), f(np.ones(2)), f(1.0, 1), f(1.0, True), f(1.0, n=1)
        assert (f(key).dtype, f(jax.random.key_data(key)).dtype) == (key.dtype, np.uint32)
        with jax.numpy_rank_promotion("raise"):
            f(1.0)
    assert len(traces) == 9
    f.clear_cache(), f(1.0), jax.clear_caches(), f(1.0)
    assert len(traces) == 11


def test_static_keyword_and_negative_positions():
    def f(x, power, *, shift):
        return x ** len(power) + shift

    for options in ({"static_argnums": 1}, {"static_argnames": "power"}, {"static_argnums": -1}):
        assert [jax.jit(**options)(f)(2, word, shift=1) for word in ("ab", "ab", "abc")] == [5, 5, 9]


def test_methods_copies_and_pickles():
    class Model:
        @functools.partial(jax.jit, static_argnums=0)
        def apply(self, x):
            """Doubles."""
            return 2 * x

    assert (Model().apply(2), Model.apply.__doc__) == (4, "Doubles.")
    assert pickle.loads(pickle.dumps(jax.jit(abs)))(-2) == copy.deepcopy(jax.jit(abs))(-2) == 2


def test_donation_reuses_memory_and_deletes_the_argument():
    step = jax.jit(lambda kept, state: {"w": state["w"] + kept}, donate_argnames="state")
    kept, state = jnp.ones(3), {"w": jnp.zeros(3)}
    for _ in range(3):
        old, address = state, state["w"].unsafe_buffer_pointer()
        state = jax.block_until_ready(step(kept, state))
        assert old["w"].is_deleted() and not kept.is_deleted() and state["w"].unsafe_buffer_pointer() == address
        assert state["w"][0] > 0
    with pytest.raises(RuntimeError, match=r"(?s)argument state\['w'\].*donate_argnums.*test_jit.py"):
        step(kept, old)
    for use in (lambda x: x + 1, np.asarray, jax.grad(jnp.sum)):
        with pytest.raises(RuntimeError, match="deleted"):
            use(old["w"])


def test_a_useless_donation_warns():
    with pytest.warns(UserWarning, match=r"not usable.*float32\[3\]"):
        jax.jit(jnp.sum, donate_argnums=0)(jnp.ones(3))


@pytest.mark.parametrize("size", [4, 1 << 18])
def test_overwriting_a_numpy_argument_changes_nothing(size):
    f = jax.jit(lambda x: x + 1)
    for _ in range(10):
        source = np.ones(size, "f4")
        result, copied = f(source), jnp.asarray(source)
        source[-1] = 7
        assert (np.asarray(result)[-1], np.asarray(copied)[-1]) == (2, 1)


@pytest.mark.parametrize("columns", [4, 20_000])
def test_awkward_numpy_layouts(columns):
    x = data(3, columns)
    for view in (x.T, x[::-1, ::2], x.astype(">f4"), np.broadcast_to(x[0], (2, columns)), np.asarray(x[0, 0])):
        assert_close(jax.jit(jnp.negative)(view), -view)


def test_computation_follows_committed_data():
    first, second = jax.devices()[:2]
    there, f = jax.device_put(np.ones(3), second), jax.jit(jnp.add)
    sent_there = jax.jit(jnp.sin, out_shardings=there.sharding)
    for _ in range(2):
        for result in (f(there, 1), f(there, jnp.ones(3)), there + 1, sent_there(1.0)):
            assert (result.device, result.committed) == (second, True)
        with jax.default_device(second):
            assert (f(1, 2).device, f(1, 2).committed) == (second, False)
        assert f(1, 2).device == first
    with pytest.raises(ValueError, match="device_put"):
        f(there, jax.device_put(1.0, first))


def test_programs_die_with_their_function():
    def f(x):
        return x + 1

    jitted = jax.jit(f)
    jitted(1.0), jax.grad(jitted)(1.0)
    program = weakref.ref(jitted.trace(1.0).jaxpr)
    del f, jitted
    gc.collect(), gc.collect()
    assert program() is None


def test_threads_have_their_own_traces_and_options():
    f, results = jax.jit(jax.grad(lambda x: jnp.sin(x) * x)), {}

    def work(i):
        with jax.enable_x64(i % 2 == 1):
            results[i] = [f(float(i)) for _ in range(20)][-1]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i in range(6):
        assert results[i].dtype.itemsize == (8 if i % 2 else 4)
        assert_close(results[i], np.sin(i) + i * np.cos(i))


def test_stages():
    f = jax.jit(lambda n, p: {"y": p["w"] @ p["w"] * n}, static_argnums=0, donate_argnums=1)
    traced = f.trace(2, {"w": jax.ShapeDtypeStruct((8, 8), "float32")})
    lowered = traced.lower()
    compiled = lowered.compile({"xla_cpu_enable_fast_math": False})
    assert "dot_general" in str(traced.jaxpr) and "stablehlo.dot_general" in str(lowered.compiler_ir())
    assert "dot(" in lowered.as_text("hlo") and "ENTRY" in compiled.as_text()
    assert "test_jit.py" in lowered.as_text(debug_info=True) and "test_jit.py" not in lowered.as_text()
    assert lowered.cost_analysis()["flops"] == compiled.cost_analysis()["flops"] == 1024 + 64
    assert compiled.memory_analysis().argument_size_in_bytes == 256
    assert compiled.out_info == {"y": jax.ShapeDtypeStruct((8, 8), "float32", sharding=jax.devices()[0])}
    assert compiled.donate_argnums == (0,)
    assert compiled.args_info[0][0]["w"].donated
    for _ in range(2):
        assert_close(compiled({"w": jnp.eye(8)}), [2 * np.eye(8)])
    with pytest.raises(TypeError, match=r"compiled for float32\[8,8\] as args\[0\]\['w'\], but got int32\[8,8\]"):
        compiled({"w": jnp.eye(8, dtype=int)})
    with pytest.raises(TypeError, match="without the static ones"):
        compiled(2, {"w": jnp.eye(8)})


def test_large_constants_are_arguments_and_names_stay_text():
    table = jnp.arange(10_000.0)

    def f(x):
        with jax.named_scope('a "quoted"\\ scope\né'):
            return jax.jit(lambda y: y + table)(x)

    f.__name__ = '9 odd" name'
    assert len(jax.jit(f).lower(1.0).as_text()) < 2000
    assert "quoted" in jax.jit(f).lower(1.0).compile().as_text()
    assert_close(jax.jit(f)(1.0), np.arange(10_000) + 1)


def test_ensure_compile_time_eval():
    @jax.jit
    def f(x):
        with jax.ensure_compile_time_eval():
            count, doubled = int(jnp.arange(3).sum()), 2 * x
        return jnp.full(count, doubled)

    assert_close(f(1.0), np.full(3, 2))


def test_tracing_leaves_the_collector_as_it_was():
    before = gc.get_threshold()
    with pytest.raises(ZeroDivisionError):
        jax.jit(jax.jit(lambda x: 1 / 0))(1.0)
    jax.jit(jax.jit(jnp.sin)).lower(1.0)
    assert gc.get_threshold() == before


def test_a_numpy_constant_is_held_once_unless_it_changes():
    table = np.ones(1000, "float32")

    def fun(x):
        x = x * table + table + jnp.asarray(table)
        table[0] = 5
        return x + table

    assert len(jax.make_jaxpr(fun)(1.0).consts) == 2
    table[0] = 1
    assert jax.jit(fun)(1.0)[:2].tolist() == [8, 4]


def test_tangents_of_integers_are_equal():
    tangent = jax.jit(jax.grad(lambda x, i: x[i], 1, allow_int=True))(np.ones(2), 1)
    assert tangent == np.zeros((), jax.float0) and not tangent != tangent


def test_only_eval_shape_can_return_a_description():
    def fun():
        return {"a": jax.ShapeDtypeStruct((3,), "int32")}

    assert jax.eval_shape(fun) == fun()
    with pytest.raises(TypeError, match="has no values"):
        jax.jit(fun)()


def test_an_inner_jit_takes_a_description_whose_value_it_does_not_use():
    described = jax.ShapeDtypeStruct((3,), "float32")
    assert jax.jit(jax.grad(lambda x: jax.jit(lambda x, s: x * s.size)(x, described)))(1.0) == 3
    with pytest.raises(TypeError, match="an argument whose value is used .* has no values"):
        jax.jit(lambda x: jax.jit(lambda x, s: x * s)(x, described))(1.0)
