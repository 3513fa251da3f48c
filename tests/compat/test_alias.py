import pickle
import sys

import numpy as np
import pytest
from support import run_python

import mini_jax
import mini_jax.numpy as jnp
from mini_jax._xla import JAXLIB_RELEASE, JAXLIB_VERSION

PROGRAM = """
import pickle, sys
import jax, jax.lax, jax.numpy as jnp
from jax.nn import initializers
import jax.scipy.special, mini_jax

class Saved: pass

assert jax.lax.sin is mini_jax.lax.sin and jax.lax is sys.modules["jax.lax"] and jax.nn.initializers is initializers
assert jnp.__spec__.name == "jax.numpy" and type(pickle.loads(pickle.dumps(Saved()))) is Saved
print(__name__, sys.argv[1:], jax.__version__, jax.version.__version_info__, jax.grad(jnp.square)(2.0))
"""
PRINTED = f"__main__ ['--flag', 'a b'] {JAXLIB_VERSION} {JAXLIB_RELEASE} 4.0\n"


@pytest.fixture
def folder(tmp_path):
    """Holds a program, and a package that stands for the real jax."""
    (tmp_path / "site/jax").mkdir(parents=True)
    for name in ("__init__", "only_theirs"):
        (tmp_path / f"site/jax/{name}.py").write_text("")
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/helper.py").write_text("")
    (tmp_path / "my code/program.py").write_text("import helper" + PROGRAM)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "cwd"),
    [(["my code/program.py"], "."), (["-m", "program"], "my code"), (["-c", PROGRAM], ".")],
    ids=["script", "module", "code"],
)
def test_launcher(folder, command, cwd):
    done = run_python("-m", "mini_jax", *command, "--flag", "a b", cwd=folder / cwd, PYTHONPATH=str(folder / "site"))
    assert done.stdout == PRINTED, done.stderr


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ([], 2, "usage:"),
        (["missing.py"], 2, "no file 'missing.py'"),
        (["-m", "missing"], 1, "No module named missing"),
        (["-c", "raise SystemExit(3)"], 3, ""),
        (["-c", "import jax.only_theirs"], 1, "`jax` is mini_jax here"),
        (["-c", "1 / 0"], 1, 'Traceback (most recent call last):\n  File "<string>"'),
    ],
)
def test_launcher_failures(folder, args, status, message):
    done = run_python("-m", "mini_jax", *args, cwd=folder, PYTHONPATH=str(folder / "site"))
    assert done.returncode == status and message in done.stderr


def test_install(folder):
    install = "import mini_jax; mini_jax.compat.install(); mini_jax.compat.install()"
    site = str(folder / "site")
    assert run_python(code=f"{install}; import jax; print(jax.jit is mini_jax.jit)", PYTHONPATH=site).stdout == "True\n"
    assert "already imported" in run_python(code=f"import jax; {install}", PYTHONPATH=site).stderr


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_child_processes_keep_the_alias(folder, method):
    (folder / "pool.py").write_text(
        "import multiprocessing, jax\n"
        "def square(x): return float(jax.numpy.square(x))\n"
        "if __name__ == '__main__':\n"
        f"    with multiprocessing.get_context({method!r}).Pool(1) as pool: print(pool.apply_async(square, "
        "[3]).get(100))"
    )
    done = run_python("-m", "mini_jax", "pool.py", cwd=folder, PYTHONPATH=str(folder / "site"))
    assert done.stdout == "9.0\n", done.stderr


AT_EXIT = """
import atexit, pickle, sys, threading
class State: pass
def report():
    main = sys.modules["__main__"]
    print(type(pickle.loads(pickle.dumps(State()))) is State, sys.argv, sys.path[0], type(main.__builtins__))
print(sorted(globals()), globals().get("__file__"), __spec__ and __spec__.name)
atexit.register(report)
threading.Thread(target=lambda: (threading.main_thread().join(), report())).start()
unclosed = open(sys.argv[1], "w")
unclosed.write("flushed")
sys.exit(3)
"""


@pytest.mark.parametrize("command", [["app/__main__.py"], ["app"], ["-m", "app"], ["-c", AT_EXIT]], ids=range(4))
def test_the_program_ends_as_under_plain_python(tmp_path, command):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(AT_EXIT)
    plain, ours = (run_python(*launcher, *command, "log", cwd=tmp_path) for launcher in ([], ["-m", "mini_jax"]))
    assert (ours.stdout, ours.stderr, ours.returncode) == (plain.stdout, "", 3)
    assert ours.stdout.count("True") == 2 and (tmp_path / "log").read_text() == "flushed"


LOOKS = """
import importlib, importlib.metadata, inspect, os, pickle, sys
os.environ["JAX_ENABLE_X64"] = "1"
import jax, mini_jax

listed = [name for name in sys.modules if name.startswith("jax.")]
inspect.stack()  # It looks at every module.
assert {"jax.nn", "jax.random", "jax.numpy.linalg"} <= set(listed) and "mini_jax.nn" not in sys.modules
assert "relu" in vars(sys.modules["jax.nn"])
for name in [*listed, "jax.scipy.special", "jax.scipy.stats.norm"]:
    assert importlib.import_module(name) is eval(name) and eval(name).__name__ == name and dir(eval(name))
assert jax.scipy.linalg.__name__ == "jax.scipy.linalg" and mini_jax.numpy.__name__ == "mini_jax.numpy"
assert importlib.metadata.version("jax") == jax.__version__

x = jax.numpy.ones(2)
assert x.dtype == "float64" and x.__array_namespace__() is jax.numpy
def check(x):
    assert all(cls.__module__.split(".")[0] == "jax" for cls in type(x).__mro__[:-1]), type(x)
    return x.sum()
check(x), jax.jit(check)(x), jax.grad(check)(x), jax.vmap(check)(x), check(jax.random.key_data(jax.random.key(0)))

jax.numpy.sum = None
assert x.sum() == 2 and mini_jax.numpy.sum(x) == 2
values = [jax, jax.numpy, jax.scipy.special, jax.Array, type(x), jax.core.Tracer, jax.numpy.float32]
assert pickle.loads(pickle.dumps(values)) == values
with open(sys.argv[1], "wb") as file:
    pickle.dump([values, x.astype("float32"), jax.random.key(3)], file)
"""


def test_the_alias_looks_like_jax_and_its_pickles_open_without_it(tmp_path):
    done = run_python("-m", "mini_jax", "-c", LOOKS, tmp_path / "values.pickle")
    assert done.returncode == 0, done.stderr
    values, x, key = pickle.loads((tmp_path / "values.pickle").read_bytes())
    assert values == [mini_jax, jnp, mini_jax.scipy.special, mini_jax.Array, type(x), mini_jax.core.Tracer, jnp.float32]
    assert x.tolist() == [1, 1] and key == mini_jax.random.key(3)
    assert x.__array_namespace__() is jnp and type(x).__module__.startswith("mini_jax.")


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python classes cannot offer a buffer before 3.12.")
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "float16", "float32", "complex64"])
@pytest.mark.parametrize("size", [0, 3, 10_000])
def test_the_buffer_protocol(dtype, size):
    want = np.arange(2 * size).reshape(2, size).astype(dtype)
    view = memoryview(jnp.asarray(want))
    assert view.readonly and view.shape == want.shape and view.tobytes() == want.tobytes()
