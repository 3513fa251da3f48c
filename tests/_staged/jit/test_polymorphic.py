"""`jit` with `polymorphic_shapes`. What each operation gives when padded is tested in `_passes/test_padding.py`."""

import math

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax._backend import executable
from mini_jax._staged.jit.polymorphic import bucket


@pytest.fixture
def compiles(monkeypatch):
    calls, compile_program = [], executable.machine_code
    monkeypatch.setattr(executable, "machine_code", lambda *args: calls.append(args) or compile_program(*args))
    with jax._base.config.eager_on_host(True):
        yield calls


def counted(function, traces):
    return lambda *args, **kwargs: traces.append(1) or function(*args, **kwargs)


def test_buckets():
    sizes = [1, 4, 5, 100, 512, 513, 768, 769, 1025, 10**6]
    assert list(map(bucket, sizes)) == [4, 4, 8, 128, 512, 768, 768, 1024, 1536, 2**20]


def test_one_trace_and_one_executable_for_each_bucket(compiles):
    traces = []
    f = jax.jit(counted(lambda x, w: (x @ w).T - x.mean(), traces), polymorphic_shapes=("t, _", None))
    for rows in [*range(1, 17), 5500, 5600]:  # The last two are too large for the host tier.
        x, w = data(rows, 3), data(3, 3)
        assert_close(f(x, w), (x @ w).T - x.mean())
    assert (len(traces), len(compiles)) == (1, 4)
    f.clear_cache()
    f(x, w)
    assert len(traces) == 2


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "bfloat16", "float64", "complex64"])
def test_dtypes(dtype, x64):
    x = data(5, 3, dtype=dtype)
    result = jax.jit(lambda x: x[::-1].T, polymorphic_shapes="b, t")(x)
    assert result.dtype == x.dtype
    assert_close(result, x[::-1].T)


def test_keys():
    keys = jax.random.split(jax.random.key(0), 5)
    f = jax.vmap(jax.random.split)
    assert_close(jax.random.key_data(jax.jit(f, polymorphic_shapes="n")(keys)), jax.random.key_data(f(keys)))


def test_specs_go_with_parameters_and_prefixes():
    def f(batch, scale, extra=None):
        return batch["x"].reshape(-1, 2).sum(1) * batch["y"] * scale + (0 if extra is None else extra.sum())

    g = jax.jit(f, static_argnums=1, polymorphic_shapes=({"x": "2*n", "y": "n"}, None, "m"))
    batch = {"x": data(10), "y": data(5)}
    assert_close(g(batch, 2), f(batch, 2))
    assert_close(g(batch, 3, extra=data(7)), f(batch, 3, data(7)))


PYTHON = {
    "equality": lambda x: x + (10 if x.shape[0] == 6 else 0),
    "whole shape": lambda x: x + (x.shape != (5,)),
    "order": lambda x: x[:2] if x.shape[0] > 5 else -x,
    "truth": lambda x: x * (2 if x.shape[0] % 2 else 3),
    "membership": lambda x: x + (x.shape[0] in (1, 7)),
    "squeeze": jnp.squeeze,
    "slice": lambda x: x[2:6],
    "len": lambda x: x / len(x),
    "numpy": lambda x: x + np.arange(x.shape[0]) * math.sqrt(x.shape[0]),
    "equal arrays": lambda x: jnp.array_equal(x * 0, jnp.zeros(6)),
    "a power too large": lambda x: x / (x.shape[0] * 2.0) ** 12 + x.shape[0] ** 11 // 10**9,
}


@pytest.mark.parametrize("function", PYTHON.values(), ids=PYTHON)
def test_python_sees_the_true_size(function, monkeypatch):
    monkeypatch.setattr("mini_jax._staged.jit.polymorphic.jit", lambda fun, **options: fun)
    f = jax.jit(function, polymorphic_shapes="n")
    for size in 5, 6, 1:
        assert_close(f(x := jnp.asarray(data(size))), function(x))


def test_an_empty_argument():
    assert jax.jit(lambda x: x.sum(0), polymorphic_shapes="n, _")(np.zeros((0, 2))).tolist() == [0, 0]


def test_an_exact_compilation_is_explained(caplog):
    with jax.explain_cache_misses():
        assert_close(jax.jit(jnp.fft.fft, polymorphic_shapes="n")(data(5)), np.fft.fft(data(5)))
    assert "for exactly n = 5. The operation fft" in caplog.text


@pytest.mark.parametrize(
    ("spec", "shapes", "message"),
    [
        (("n", "n"), [(5,), (6,)], r"y must be float32\[n\] \(with n = 5\), but is float32\[6\]"),
        (("2*n", None), [(5,), (5,)], "n must be a whole number"),
        (("n, 3", None), [(5, 2), ()], "x: .* has size 3 along axis 1"),
        (("n", None), [(5, 2), ()], "2 dimensions"),
        (("n",), [(5,), ()], "1 entries, for 2"),
        (("n $", None), [(5,), ()], "is not a size"),
        (("n*m", None), [(6,), ()], "cannot be found"),
    ],
)
def test_shapes_that_break_the_spec(spec, shapes, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda x, y: x + y, polymorphic_shapes=spec)(*[np.zeros(shape, "float32") for shape in shapes])


def test_a_fault_of_the_function_is_reported_with_true_sizes():
    with pytest.raises(TypeError, match=r"\(5,\) and \(3,\)"):
        jax.jit(lambda x: x + jnp.ones(3), polymorphic_shapes="n")(data(5))


def test_transformations_from_outside_share_the_buckets(compiles):
    def loss(w, x):
        return jnp.log(x @ w).mean() + jnp.prod(x, 0).sum()

    f, w = jax.jit(loss, polymorphic_shapes=(None, "t, _")), data(3, low=1, high=2)
    for rows in 5, 6, 7:
        x = data(rows, 3, low=0.5, high=1.5)
        assert_close(jax.grad(f, (0, 1))(w, x), jax.grad(loss, (0, 1))(w, x))
    assert len(compiles) == 2
    assert_close(jax.vmap(f, (None, 0))(w, np.stack([x, x + 1])), np.stack([loss(w, x), loss(w, x + 1)]))
    assert_close(jax.jit(jax.vjp(f, w, x)[1])(1.0), jax.grad(loss, (0, 1))(w, x))
    assert_close(jax.jit(f)(w, x), loss(w, x))


def test_donation():
    state, x = jnp.ones(3), jnp.ones(5)
    step = jax.jit(lambda state, x: (state + x.sum(), 2 * x), donate_argnums=(0, 1), polymorphic_shapes=(None, "n"))
    assert_close(step(state, x), (np.full(3, 6), np.full(5, 2)))
    assert state.is_deleted() and x.is_deleted()


def test_sharded_arguments(mesh):
    rows = jax.NamedSharding(mesh, jax.P("x"))
    f = jax.jit(lambda x: jax.nn.softmax(x), out_shardings=rows, polymorphic_shapes=("_, t",))
    result = f(jax.device_put(data(4, 5), rows))
    assert_close(result, jax.nn.softmax(data(4, 5)))
    assert result.sharding.is_equivalent_to(rows, 2)
    assert_close(jax.jit(jnp.mean, polymorphic_shapes="b, _")(jax.device_put(data(6, 5), rows)), data(6, 5).mean())


def test_the_padding_is_no_nan_to_debug():
    with jax.debug_nans():
        assert_close(jax.jit(lambda x: x / x, polymorphic_shapes="n")(jnp.ones(5)), np.ones(5))
