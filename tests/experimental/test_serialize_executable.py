import numpy as np
import pytest
from support import assert_close, data, run_python

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import NamedSharding, P, export
from mini_jax.experimental import serialize_executable
from mini_jax.experimental.layout import Format, Layout
from mini_jax.experimental.serialize_executable import deserialize_and_load, serialize

X, W = data(4, 64), data(64, 8, seed=1)

pytestmark = pytest.mark.usefixtures("stores_every_executable")


@pytest.fixture(scope="module")
def stored():
    return serialize(jax.jit(lambda x: x @ W).lower(X).compile())


def test_a_round_trip_keeps_the_whole_interface(mesh):
    def step(state, unused, key):
        return {"y": state @ W, "state": state + 1, "key": jax.random.fold_in(key, 1)}

    rows, key = Format(Layout((1, 0)), NamedSharding(mesh, P("x"))), jax.random.key(0)
    jitted = jax.jit(step, donate_argnums=0, out_shardings={"y": None, "state": rows, "key": None})
    compiled = jitted.lower(jax.device_put(X, rows), 1.0, key=key).compile()
    loaded = deserialize_and_load(*serialize(deserialize_and_load(*serialize(compiled))))
    assert (loaded.input_formats, loaded.output_formats) == (compiled.input_formats, compiled.output_formats)
    for _ in range(2):
        result = loaded(state := jax.device_put(X, rows), 1.0, key=key)
        assert state.is_deleted() and result.pop("key") == jax.random.fold_in(key, 1)
        assert_close(result, {"y": X @ W, "state": X + 1})
    with pytest.raises(TypeError, match="was compiled for"):
        loaded(X[:2], 1.0, key=key)


def test_a_function_from_the_disk_cache_keeps_its_code():
    again = jax.jit(lambda x: x @ W + 1).lower(X)
    again.compile()
    assert (compiled := again.compile())._executable.was_loaded
    assert_close(deserialize_and_load(*serialize(compiled))(X), X @ W + 1)


def test_loading_onto_another_device(stored):
    y = deserialize_and_load(*stored, execution_devices=jax.devices()[2:3])(X)
    assert y.device == jax.devices()[2]
    assert_close(y, X @ W)


def test_a_fresh_process_finds_its_kernels(tmp_path):
    (tmp_path / "code").write_bytes(serialize(jax.jit(jnp.linalg.eigvalsh).lower(jnp.eye(40)).compile())[0])
    code = """
        import pathlib, numpy as np, mini_jax as jax
        from mini_jax.experimental.serialize_executable import deserialize_and_load
        trees = jax.tree.structure(((0,), {})), jax.tree.structure(0)
        assert np.allclose(deserialize_and_load(pathlib.Path("code").read_bytes(), *trees)(3 * np.eye(40)), 3)
    """
    assert (done := run_python(code=code, cwd=tmp_path)).returncode == 0, done.stderr


def test_damaged_and_foreign_bytes_never_reach_jaxlib(stored, monkeypatch):
    blob, *trees = stored
    monkeypatch.setattr(serialize_executable.compiler, "deserialize", None)
    places = np.random.default_rng(0).integers(0, len(blob), 50)
    flipped = [blob[:i] + bytes([blob[i] ^ 1]) + blob[i + 1 :] for i in (*range(32), *places)]
    for bad in [
        *flipped,
        *[blob[:i] for i in (0, 5, *places)],
        blob + b"\n",
        export.export(jax.jit(abs))(1).serialize(),
    ]:
        with pytest.raises(ValueError, match="executable"):
            deserialize_and_load(bad, *trees)
    with pytest.raises(ValueError, match="out_tree with 1 leaves"):
        deserialize_and_load(blob, trees[0], jax.tree.structure((1, 2)))
    with pytest.raises(ValueError, match="for 1 device"):
        deserialize_and_load(*stored, execution_devices=jax.devices())
    monkeypatch.setattr(serialize_executable.disk_cache, "processor", lambda: "Z80")
    with pytest.raises(ValueError, match="another processor"):
        deserialize_and_load(*stored)
    monkeypatch.setattr(serialize_executable, "JAXLIB_VERSION", "0.0.1")
    with pytest.raises(ValueError, match="compiled for jaxlib"):
        deserialize_and_load(*stored)


def test_what_needs_this_process_is_refused():
    ref = jax.new_ref(0.0)
    for fun, words in [(lambda x: jax.pure_callback(abs, x, x), "calls back"), (ref.set, "uses refs")]:
        with pytest.raises(ValueError, match=words):
            serialize(jax.jit(fun).lower(1.0).compile())
