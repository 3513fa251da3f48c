"""An array in another layout has the same values, whatever reads it."""

import copy
import pickle

import numpy as np
import pytest
from support import assert_close, data, run_python

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import NamedSharding, P, export, lax
from mini_jax.experimental import io_callback
from mini_jax.experimental.layout import Format, Layout, with_layout_constraint

COLUMNS, ROWS, AUTO = Layout((1, 0)), Layout((0, 1)), Layout.AUTO
X = data(4, 6)

pytestmark = pytest.mark.usefixtures("stores_every_executable")


def order(x):
    return x.format.layout.major_to_minor


def on(i):
    return jax.sharding.SingleDeviceSharding(jax.devices()[i])


@pytest.fixture(params=["one device", "mesh"])
def sharding(request, mesh):
    return on(1) if request.param == "one device" else NamedSharding(mesh, P("x", "y"))


def in_a_ref(x):
    ref = jax.new_ref(x)
    jax.jit(lambda: ref.set(ref[...] * 2))()
    return ref[...] / 2


USES = {
    "numpy": lambda x: x,
    "eager": lambda x: (x + x) / 2,
    "index": lambda x: jnp.stack(list(x)),
    "reshape": lambda x: x.ravel().reshape(x.shape),
    "jit": jax.jit(lambda x: x * 1),
    "constant": lambda x: jax.jit(lambda: x * 1)(),
    "grad": jax.grad(lambda x: (x * x).sum() / 2),
    "scan": lambda x: lax.scan(lambda c, row: (c, row), 0, x)[1],
    "callback": jax.jit(lambda x: jax.pure_callback(np.asarray, x, x)),
    "ordered": jax.jit(lambda x: io_callback(np.asarray, x, x, ordered=True), out_shardings=Format(AUTO)),
    "copy": copy.copy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "other device": lambda x: jax.device_put(x, on(2)) * 1,
    "other mesh": lambda x: jax.device_put(x, NamedSharding(jax.make_mesh((4,), "i"), P("i"))) * 1,
    "host memory": lambda x: jax.device_put(x, jax.memory.Space.Host) * 1,
    "blocks": lambda x: (
        1 * jax.make_array_from_single_device_arrays(x.shape, x.sharding, [s.data for s in x.addressable_shards])
    ),
    "ref": in_a_ref,
    "export": lambda x: export.export(jax.jit(lambda x: x * 1))(x).call(x),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_column_major_array_has_its_values(use, sharding):
    x = jax.device_put(X, Format(COLUMNS, sharding))
    assert order(x) == (1, 0) and x.sharding == sharding
    assert_close(np.asarray(use(x)), X)


@pytest.mark.parametrize(("shape", "dtype"), [((3, 2, 5), "bfloat16"), ((3, 2, 5), "int4"), ((30, 20, 50), "float32")])
def test_other_dtypes_and_sizes(shape, dtype):
    want = (np.arange(np.prod(shape)).reshape(shape) % 7).astype(jnp.dtype(dtype))
    x = jax.device_put(want, Format(Layout((1, 2, 0)), on(0)))
    assert order(x) == (1, 2, 0) and x.tobytes() == want.tobytes()
    assert np.array_equal(x.astype("float32"), want.astype("float32"))


def test_keys_have_layouts():
    keys = jax.random.split(jax.random.key(0), (2, 3))
    laid_out = jax.device_put(keys, Format(COLUMNS, on(0)))
    assert order(laid_out) == (1, 0) and order(keys) == (0, 1)
    assert np.array_equal(jax.jit(jax.random.key_data)(laid_out), jax.random.key_data(keys))


def test_dlpack_shares_the_strides():
    x = jax.device_put(X, Format(COLUMNS, on(0)))
    assert np.from_dlpack(x).strides == (4, 16)
    for shared in (np.from_dlpack(x), np.from_dlpack(x, copy=True), jnp.from_dlpack(x) * 1):
        assert np.array_equal(shared, X)


def test_the_dispatcher_tells_layouts_apart(sharding):
    given = [jax.device_put(X, Format(layout, sharding)) for layout in (ROWS, COLUMNS)]
    flip = jax.jit(lambda x: x + 1, out_shardings=Format(COLUMNS, sharding))
    plain, compiled = jax.jit(lambda x: x * 2), jax.jit(lambda x: x * 2).lower(given[0]).compile()
    takes_columns = jax.jit(lambda x: x * 2, in_shardings=Format(COLUMNS, sharding))
    for x in given * 3:
        assert_close([plain(x), compiled(x), plain(flip(x)) - 2], [2 * X] * 3)
        assert_close([takes_columns(X), takes_columns(jnp.asarray(X)), takes_columns(given[1])], [2 * X] * 3)


def test_donation_keeps_or_changes_the_layout(sharding):
    for wanted in (Format(COLUMNS, sharding), sharding):
        x = jax.device_put(X, Format(COLUMNS, sharding))
        kept = jax.jit(lambda: x * 1)  # noqa: B023
        kept()
        y = jax.jit(lambda x: x + 1, out_shardings=wanted, donate_argnums=0)(x)
        assert x.is_deleted() and order(y) == ((0, 1) if wanted is sharding else (1, 0))
        assert_close([y, kept()], [X + 1, X])


def test_the_compiler_chooses(sharding):
    stand_in = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=sharding)
    turn = jax.jit(lambda x, unused: x.T, in_shardings=Format(AUTO), out_shardings=Format(AUTO))
    compiled = turn.lower(stand_in, 0.0).compile()
    (taken, _), _ = compiled.input_formats
    y = compiled(jax.device_put(X, taken), 0.0)
    assert y.format == compiled.output_formats == compiled.out_info.format
    assert order(y) == taken.layout.major_to_minor[::-1] and np.array_equal(y, X.T)


def test_constraints(sharding):
    def square(x):
        return with_layout_constraint(x * x, COLUMNS)

    x = jax.device_put(X, sharding)
    by_format = jax.jit(lambda x: lax.with_sharding_constraint(x * x, Format(COLUMNS, sharding)))
    for y in (square(x), jax.jit(square)(x), by_format(x)):
        assert order(y) == (1, 0)
        assert_close(y, X * X)
    assert order(jax.device_put(y, y.sharding, may_alias=False)) == (1, 0)
    assert_close(jax.jit(jax.grad(lambda x: square(x).sum()))(x), 2 * X)
    assert order(jax.jit(jax.vmap(square, 1, 1))(np.stack([X, X], 1))) == (1, 2, 0)


def test_the_disk_cache_keeps_layouts_apart(tmp_path):
    code = """
        import numpy as np, mini_jax as jax
        from mini_jax.experimental.layout import Format, Layout
        want = np.arange(6.0).reshape(2, 3)
        for layout in (Layout((1, 0)), Layout((0, 1))):
            x = jax.device_put(want, Format(layout, jax.devices()[0]))
            y = jax.jit(lambda x: x.T, out_shardings=Format(layout, x.sharding))(x)
            assert y.format == x.format and np.array_equal(y + 0, want.T)
    """
    for _ in range(2):
        assert (done := run_python(code=code, JAX_COMPILATION_CACHE_DIR=tmp_path)).returncode == 0, done.stderr


def identity(**options):
    return jax.jit(lambda weights: weights, **options)


MISTAKES = {
    "names each": lambda: Layout((0, 2)),
    "needs a sharding too": lambda: Format(COLUMNS),
    "weights has the shape": lambda: identity(in_shardings=Format(Layout((0,)), on(0)))(X),
    "result has the shape": lambda: identity(out_shardings=Format(Layout((0,)), on(0)))(X),
    "weights cannot have the tiling": lambda: identity(in_shardings=Format(Layout((0, 1), [(2, 2)]), on(0)))(X),
    "takes weights in": lambda: identity(in_shardings=Format(COLUMNS, on(0)))(jax.device_put(X, on(0))),
    "Pass Format": lambda: identity(in_shardings=COLUMNS),
    "orders the dimensions": lambda: jax.device_put(X, Format(AUTO, on(0))),
    "cannot give its result": lambda: jnp.zeros((2, 2), device=Format(COLUMNS, on(0))),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_mistake(words):
    with pytest.raises(ValueError, match=words):
        MISTAKES[words]()
