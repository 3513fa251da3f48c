import ml_dtypes
import numpy as np
import pytest
from support import assert_close

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax._core import dtypes

NARROW = [name for name in dtypes.ML_DTYPE_NAMES if hasattr(ml_dtypes, name)]


@pytest.mark.parametrize("dtype", ["bool", "int8", "float32", "complex64", *NARROW])
def test_round_trips(dtype, tmp_path):
    x = jnp.asarray(np.array([[1, 2, 1], [4, 1, 2]]).astype(dtype))
    jnp.save(tmp_path / "x", x)
    jnp.savez(tmp_path / "both", x, named=np.asarray(x).T)
    with jnp.load(tmp_path / "both.npz") as archive:
        assert sorted(archive) == ["arr_0", "named"]
        loaded = [jnp.load(tmp_path / "x.npy"), archive["arr_0"], archive["named"].T]
    assert isinstance(loaded[0], jax.Array)
    assert [y.dtype for y in loaded] == [x.dtype] * 3
    assert [y.tolist() for y in loaded] == [x.tolist()] * 3


def test_float8_e5m2_as_numpy_writes_it(tmp_path):
    x = np.arange(4).astype("float8_e5m2")
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "x.npz", x=x)
    with open(tmp_path / "x.npy", "rb") as file, jnp.load(tmp_path / "x.npz") as archive:
        for y in (jnp.load(tmp_path / "x.npy"), jnp.load(file), archive["x"]):
            assert (y.dtype, y.tolist()) == (x.dtype, [0, 1, 2, 3])


def test_other_layouts_and_contents(tmp_path):
    path, x = tmp_path / "x.npy", np.arange(6).reshape(2, 3)
    for stored in (x.astype(">f8"), np.asfortranarray(x)):
        np.save(path, stored)
        assert_close([jnp.load(path), jnp.load(path, mmap_mode="r")], [x, x])
    np.save(path, np.array(["text"]))
    assert jnp.load(path).tolist() == ["text"]
    np.save(path, np.array([{}]))
    with pytest.raises(ValueError, match="allow_pickle"):
        jnp.load(path)


def test_bytes_text_and_iterables(tmp_path):
    (path := tmp_path / "raw").write_bytes(raw := np.array([1, 2, 3], ">i2").tobytes())
    for x in [
        jnp.frombuffer(raw, ">i2"),
        jnp.frombuffer(np.array([0.0, 1, 2, 3]).tobytes(), offset=8),
        jnp.fromfile(path, ">i2"),
        jnp.fromstring("1, 2,3", sep=","),
        jnp.fromiter(iter(range(1, 9)), int, 3),
        jnp.fromiter([1, 2, 3], int, like=jnp.ones(1)),
        jnp.fromfile(path, ">i2", like=None),
    ]:
        assert x.tolist() == [1, 2, 3]


def test_a_stream_is_not_read_while_tracing():
    with pytest.raises(NotImplementedError, match="only once"):
        jax.jit(lambda: jnp.fromiter(iter([1]), int))()
