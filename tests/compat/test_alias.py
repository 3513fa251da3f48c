import pytest
from support import run_python

PROGRAM = """
import pickle, sys
import jax, jax.lax, jax.numpy as jnp
from jax.nn import initializers
import jax.scipy.special, mini_jax

class Saved: pass

assert jax.lax is mini_jax.lax is sys.modules["jax.lax"] and jax.nn.initializers is initializers
assert jnp.__spec__.name == "mini_jax.numpy" and type(pickle.loads(pickle.dumps(Saved()))) is Saved
print(__name__, sys.argv[1:], jax.__version__, jax.version.__version_info__, jax.grad(jnp.square)(2.0))
"""
PRINTED = "__main__ ['--flag', 'a b'] 0.10.2 (0, 10, 2) 4.0\n"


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
