"""Arrays as other libraries meet them."""

import copy
import pickle

import numpy as np
import pandas
import pytest
import scipy.linalg
import scipy.stats
from matplotlib.figure import Figure
from sklearn.linear_model import LinearRegression
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp


def aligned(values, offset=0):
    """Returns a copy whose first byte is `offset` past a multiple of 64."""
    raw = np.zeros(values.nbytes + 128, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    result = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    result[...] = values
    return result


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "bfloat16", "float8_e4m3fn", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_dlpack_round_trip(dtype, shape):
    x = jnp.asarray(data(*shape, dtype=dtype))
    back = jnp.from_dlpack(x)
    assert back.dtype == x.dtype
    assert_close(back, x, tol=0)
    if x.dtype.isbuiltin == 1:
        assert_close(np.from_dlpack(x), x, tol=0)


class Foreign:
    """An array of a library that speaks nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("view", [np.asarray, np.transpose, np.flip, lambda x: x[::2, 1:], lambda x: x.swapaxes(0, 1)])
def test_any_layout_is_imported_rightly(view):
    x = view(aligned(data(4, 3, 2)))
    assert_close(jax.jit(lambda y: y + 1)(jnp.from_dlpack(Foreign(x))), x + 1)


def test_dlpack_copies_only_when_asked_or_forced():
    x = aligned(data(4, 4))
    assert jnp.from_dlpack(x, copy=False).unsafe_buffer_pointer() == x.ctypes.data
    own = jnp.from_dlpack(x, copy=True)
    x[0, 0] = 99
    assert own[0, 0] != 99
    assert np.from_dlpack(own).ctypes.data == own.unsafe_buffer_pointer() != np.from_dlpack(own, copy=True).ctypes.data
    second = jax.devices()[1]
    assert jax.dlpack.from_dlpack(x, second).device == second
    for source, options in [
        (x.T, {}),
        (aligned(x, offset=4), {}),
        (aligned(x.astype(np.float64)), {}),
        (np.broadcast_to(x, x.shape), {}),
        (x, {"device": second}),
    ]:
        assert_close(jnp.from_dlpack(source, **options), source)
        with pytest.raises(ValueError, match="a copy is needed"):
            jnp.from_dlpack(source, copy=False, **options)


def test_arrays_on_several_devices_are_shared_by_shard():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    x = jax.device_put(data(4, 2), jax.NamedSharding(mesh, jax.P("i")))
    for ask in (x.__dlpack__, x.__dlpack_device__):
        with pytest.raises(BufferError, match="sharded"):
            ask()
    assert_close(np.from_dlpack(x.addressable_data(1)), data(4, 2)[2:])


def test_another_librarys_gpu_array_is_read_through_dlpack():
    source = Foreign(x := aligned(data(4, 4)))
    source.__cuda_array_interface__ = {}
    own = jnp.asarray(source)
    x[0, 0] = 99
    assert_close(own, data(4, 4))
    assert not hasattr(own, "__cuda_array_interface__")


def test_dlpack_refusals():
    with pytest.raises(TypeError, match="not a list"):
        jnp.from_dlpack([1])
    for x in jnp.int4(1), jax.random.key(0):
        with pytest.raises(BufferError, match="cannot carry"):
            x.__dlpack__()
    (deleted := jnp.ones(2)).delete()
    with pytest.raises(RuntimeError, match="deleted"):
        np.from_dlpack(deleted)


def test_array_api():
    x, info = jnp.ones(2), jnp.__array_namespace_info__()
    assert x.__array_namespace__(api_version=jnp.__array_api_version__) is jnp
    assert x.__array_module__([np.ndarray, type(x)]) is jnp and x.__array_module__([list]) is NotImplemented
    with pytest.raises(ValueError, match="2024.12"):
        x.__array_namespace__(api_version="2019.1")
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32"]
    assert info.default_device() in info.devices()
    with jax.enable_x64():
        assert info.default_dtypes()["indexing"] == np.int64 and len(info.dtypes()) == 13


def test_buffer_protocol():
    assert jnp.arange(3).__buffer__(0).tolist() == [0, 1, 2]
    with pytest.raises(BufferError):
        jnp.bfloat16(1).__buffer__(0)


@pytest.mark.parametrize("make", [lambda: jnp.sin(1), lambda: jnp.ones(20_000, "bfloat16"), lambda: jnp.int4([1, -2])])
def test_pickles_and_copies_keep_the_type(make):
    x = make()
    for twin in pickle.loads(pickle.dumps(x)), copy.copy(x), copy.deepcopy(x):
        assert jax.typeof(twin) is jax.typeof(x) and twin.tobytes() == x.tobytes()


def test_functions_and_scalar_types_pickle_by_name():
    for value in jnp.sin, jnp.asin, jnp.mod, jnp.float32, jnp.bfloat16, jax.lax.exp:
        assert pickle.loads(pickle.dumps(value)) is value


def test_formatting():
    x = jnp.array([1.5, 2.25])
    assert (f"{x}", f"{x[1]:.1f}", f"{jnp.bfloat16(2):>6.2f}") == ("[1.5  2.25]", "2.2", "  2.00")
    assert jnp.array_str(x, precision=1) == "[1.5 2.2]" and "[1.5 , 2.25]" in jnp.array_repr(x)
    with jnp.printoptions(precision=1):
        assert repr(x) == "Array([1.5, 2.2], dtype=float32)"


def test_text_and_objects_become_numbers_only_on_request():
    for source in ["1.5", "2"], np.array(["1.5", "2"]), np.array([1.5, 2], object):
        assert jnp.array(source, float).tolist() == [1.5, 2]
        with pytest.raises(TypeError, match="only booleans and numbers"):
            jnp.array(source)
    with pytest.raises(ValueError, match="could not convert"):
        jnp.array(["one"], float)


def test_arrays_options_by_position_are_deprecated():
    with pytest.warns(DeprecationWarning, match="by keyword"):
        assert jnp.array(1, None, True, "K", 2).shape == (1, 1)
    with pytest.raises(TypeError, match="once each"):
        jnp.array(1, None, True, copy=False)


def test_scipy():
    a = data(3, 3)
    assert_close(scipy.linalg.inv(jnp.asarray(a)), np.linalg.inv(a))
    assert_close(scipy.stats.zscore(jnp.asarray(a)), scipy.stats.zscore(a))


def test_pandas_scikit_learn_and_matplotlib():
    table = data(6, 2)
    x, y = jnp.asarray(table), jnp.asarray(table @ np.float32([2, -1]))
    assert pandas.DataFrame(x).equals(pandas.DataFrame(table))
    assert pandas.Series(x[:, 0]).equals(pandas.Series(table[:, 0]))
    assert pandas.DataFrame({"a": x[:, 0]}).equals(pandas.DataFrame({"a": table[:, 0]}))
    assert_close(LinearRegression().fit(x, y).coef_, np.float32([2, -1]), 1e-4)
    axes = Figure().subplots()
    assert_close(axes.plot(x[:, 0], y)[0].get_xydata()[:, 1], y)
    assert axes.hist(y)[0].sum() == 6 and axes.imshow(x).get_array().shape == (6, 2)
