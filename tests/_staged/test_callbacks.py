import io
import logging

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.experimental import io_callback

either_way = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@either_way
def test_pure_callback_takes_and_returns_trees(wrap):
    def f(x):
        return jax.pure_callback(lambda p, word: {word: np.sin(p[0]).astype("f8")}, {"y": x}, [x], word="y")

    assert_close(wrap(f)(data(3)), [np.sin(data(3))])


@either_way
@pytest.mark.parametrize(
    ("method", "shapes"),
    [(None, [((2,), ())] * 3), ("expand_dims", [((3, 2), (1,))]), ("broadcast_all", [((3, 2), (3,))])],
)
def test_pure_callback_under_vmap(wrap, method, shapes):
    seen = []

    def scale(x, by):
        seen.append((x.shape, by.shape))
        return np.asarray(x) * np.asarray(by)[..., None]

    mapped = jax.vmap(lambda x, by: jax.pure_callback(scale, x, x, by, vmap_method=method), (1, None))
    assert_close(wrap(mapped)(data(2, 3), 2.0), 2 * data(2, 3).T)
    assert seen == shapes


@either_way
@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda x: np.ones(2, "f4"), r"result is float32\[2\], but result_shape_dtypes promised float32\[3\]"),
        (lambda x: np.ones(3, "i4"), r"result is int32\[3\]"),
        (lambda x: None, "result is object"),
        (lambda x: {"a": x, "b": x}, "result is object"),
        (lambda x: 1 / 0, "ZeroDivisionError: division by zero"),
    ],
)
def test_a_bad_callback_is_an_error_and_the_next_call_works(wrap, callback, message):
    def run(function):
        return np.asarray(wrap(lambda x: io_callback(function, x, x, ordered=True))(data(3)))

    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run(callback)
    assert_close(run(np.negative), -data(3))
    jax.effects_barrier()


def test_ordered_effects_keep_their_order_through_control_flow():
    seen = []

    def note(x):
        io_callback(lambda value: seen.append(int(value)), None, x, ordered=True)
        return x + 1

    @jax.jit
    def run(x):
        x = lax.scan(lambda c, _: (note(c), None), note(x), length=3, unroll=2)[0]
        x = lax.cond(x > 0, jax.jit(note), lambda y: y, x)
        return lax.while_loop(lambda y: note(y) % 4 != 0, lambda y: y + 1, x) + 1

    run(run(0))
    jax.effects_barrier()
    assert seen == list(range(16))


def test_under_vmap_only_the_elements_that_take_a_branch_call_back():
    seen = []

    def note(x):
        jax.debug.callback(lambda value: seen.append(int(value)), x)
        return x + 10

    assert jax.vmap(lambda x: lax.cond(x % 2, note, lambda y: y, x))(jnp.arange(4)).tolist() == [0, 11, 2, 13]
    jax.vmap(lambda x: lax.while_loop(lambda y: y < 40, note, x))(jnp.array([25, 50]))
    jax.effects_barrier()
    assert sorted(seen) == [1, 3, 25, 35]


def test_reverse_mode_through_while_loop_prints_once_and_refuses_io():
    seen = []

    def run(call, x):
        return lax.while_loop(lambda y: y < 20, lambda y: call(y) or 2 * y, x)

    assert jax.grad(run, 1)(lambda y: jax.debug.callback(seen.append, y), 1.0) == 32
    jax.effects_barrier()
    assert len(seen) == 5
    with pytest.raises(NotImplementedError, match="Use scan"):
        jax.grad(run, 1)(lambda y: io_callback(print, None, y), 1.0)


@either_way
def test_print_and_log(wrap, capsys, caplog):
    def f(x):
        jax.debug.print("{0:.1f} {word} {y}", x, word='"a"\\', y=x + 1, ordered=True)
        jax.debug.log("x is {}", x)

    with caplog.at_level(logging.INFO):
        wrap(f)(1.25)
        jax.effects_barrier()
    assert capsys.readouterr().out == '1.2 "a"\\ 2.25\n'
    assert [(r.message, r.filename) for r in caplog.records] == [("x is 1.25", "test_callbacks.py")]


def test_mistakes():
    with pytest.raises(ValueError, match="never uses"):
        jax.debug.print("no field", 1.0)
    with pytest.raises(ValueError, match="custom_jvp"):
        jax.grad(lambda x: jax.pure_callback(np.sin, x, x))(1.0)
    with pytest.raises(ValueError, match="no order"):
        jax.vmap(lambda x: io_callback(np.sin, x, x, ordered=True))(data(2))


def test_breakpoint_shows_traced_values():
    output = io.StringIO()

    def inner(y):
        jax.debug.breakpoint(stdin=io.StringIO("p y\nup\nx + 1\nnothing\nbt\nc\n"), stdout=output, num_frames=2)
        return y

    assert jax.jit(lambda x: inner(2 * x))(np.int32(3)) == 6
    jax.effects_barrier()
    for expected in ("Array(6, dtype=int32)", "Array(4, dtype=int32)", "NameError", "in inner"):
        assert expected in output.getvalue()


def test_a_sharding_names_the_device_that_calls(mesh):
    def double_on(device, x):
        return jax.pure_callback(lambda v: 2 * v, x, x, sharding=jax.sharding.SingleDeviceSharding(device))

    x, double = (
        jax.device_put(np.arange(4.0), jax.NamedSharding(mesh, jax.P("x"))),
        jax.jit(double_on, static_argnums=0),
    )
    device = mesh.devices[1, 0]
    assert "device_ids=[2]" in double.lower(device, x).as_text() and double(device, x).tolist() == [
        0,
        2,
        4,
        6,
    ]
    with pytest.raises(ValueError, match="but the program runs on"):
        double(device, np.arange(4.0))
    with pytest.raises(NotImplementedError, match="the one device"):
        jax.pure_callback(abs, x, x, sharding=x.sharding)


def test_every_device_gets_the_result(mesh):
    x = jax.device_put(np.arange(4.0), jax.NamedSharding(mesh, jax.P("x")))
    result = jax.jit(lambda x: jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), x.dtype), x))(x)
    assert [shard.data.item() for shard in result.addressable_shards] == [6] * 4
