"""What any release has written, every later one must open."""

import collections
import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from stored.make import VALUES, layouts
from support import assert_close, data, run_python

import mini_jax as jax

releases = pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)


@releases
def test_pickles(folder):
    (array, weak), (key, rbg), treedef = (pickle.loads((folder / f"{name}.pickle").read_bytes()) for name in VALUES)
    assert (array.dtype, array.tolist()) == ("bfloat16", [[0, 1, 2], [3, 4, 5]])
    assert weak == 1.5 and weak.weak_type
    assert (str(key.dtype), jax.random.key_data(key).tolist()) == ("key<fry>", [0, 7])
    assert (str(rbg.dtype), rbg.shape) == ("key<rbg>", (2,))
    assert treedef == VALUES["treedef"]()


@releases
def test_a_tree_of_layouts(folder):
    assert pickle.loads((path := folder / "layouts.pickle").read_bytes()) == layouts()
    done = run_python(code=f"import pickle; pickle.load(open({str(path)!r}, 'rb'))")  # Before mini_jax is imported.
    assert done.returncode == 0, done.stderr


@releases
def test_the_model(folder):
    loaded = jax.export.deserialize((folder / "model.export").read_bytes())
    w, x, key = data(2, 2), data(3, 4), jax.random.key(5)
    rows = x[1:].reshape(-1, 2)
    y, result = np.tanh(rows @ w + [1, 2]), loaded.call({"w": w}, x, key=key)
    assert loaded.platforms == ("cpu", "tpu") and result["rest"][1] == jax.random.fold_in(key, 1)
    assert_close((result["mean"], result["rest"][0]), (y.mean(), np.linalg.cholesky(w @ w.T)), 1e-4)
    assert_close(jax.grad(lambda w: loaded.call({"w": w}, x, key=key)["mean"])(w), rows.T @ (1 - y**2) / y.size, 1e-4)
    with pytest.raises(ValueError, match="b >= 2"):
        loaded.call({"w": w}, x[:1], key=key)


@releases
def test_the_sharded_export(folder):
    loaded, x = jax.export.deserialize((folder / "sharded.export").read_bytes()), data(4, 2)
    (rows,) = loaded.in_shardings_jax(jax.make_mesh((2,), ("x",)))
    result = loaded.call(jax.device_put(x, rows))
    assert_close(result, x - x.mean(0))
    assert result.sharding.shard_shape(x.shape) == (2, 2)


def test_pickles_name_only_what_we_keep():
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith(("mini_jax", "jax")):
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps([make() for make in VALUES.values()]))).load()
    kept = "Array._restore random.key_dtype tree_util._restore_treedef tree_util.Partial".split()
    assert names == {f"mini_jax.{name}" for name in kept}


def test_a_named_tuple_with_its_own_flattening_keeps_it():
    Pair = collections.namedtuple("Pair", "value label")
    jax.tree_util.register_pytree_node(Pair, lambda p: ([p.value], p.label), lambda label, xs: Pair(xs[0], label))
    assert copy.deepcopy(jax.tree.structure([Pair(1, "a")])).unflatten([2]) == [Pair(2, "a")]


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("jax-*/values.pickle")), ids=lambda p: p.parent.name)
def test_what_jax_pickled_opens_under_the_alias(path):
    code = f"import jax_values; jax_values.check({str(path)!r})"
    done = run_python("-m", "mini_jax", code=code, cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stderr
