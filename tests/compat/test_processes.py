"""Which Pythons get the alias: children of the launcher, and all in an environment that has the switch."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import mini_jax
from mini_jax import __main__ as launcher
from mini_jax._xla import JAXLIB_VERSION
from mini_jax.compat import _children, _switch

ROOT = Path(mini_jax.__file__).parent.parent
WHICH = (
    "import importlib.util as u; print('ours' if 'mini_jax' in u.find_spec('jax').origin.split('/')[-2] else 'real')"
)


class Environment:
    """A virtual environment with this one's packages, and a package that stands for the real jax."""

    def __init__(self, folder, has_mini_jax):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, str(folder / "bin/python")
        (self.site,) = folder.glob("lib/*/site-packages")
        (self.site / "jax").mkdir()
        (self.site / "jax/__init__.py").write_text("")
        (self.site / "libraries.pth").write_text("\n".join(site.getsitepackages()))
        if has_mini_jax:
            (self.site / "installed.pth").write_text(str(ROOT))

    def run(self, *args, cwd=None, **variables):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "MINI_JAX"))}
        options = {"env": env | variables, "cwd": cwd or self.folder, "capture_output": True, "text": True}
        done = subprocess.run([self.python, *map(str, args)], **options, timeout=300)
        assert done.returncode == 0 and not done.stderr, done.stderr
        return done.stdout.strip()


CHILDREN = """
import json, os, shlex, subprocess, sys
which, other, custom = sys.argv[1:]
run = lambda *args, **options: subprocess.check_output(*args, text=True, cwd="/", **options).strip()
python = [sys.executable, "-c", which]
print(json.dumps({
    "plain": run(python),
    "shell": os.popen("cd /; " + shlex.join(python)).read().strip(),
    "grandchild": run([sys.executable, "-c", f"import subprocess; subprocess.run({python!r})"]),
    "own path": run(python, env={**os.environ, "PYTHONPATH": custom}),
    "own path, in a shell": run(shlex.join(python), shell=True, env={**os.environ, "PYTHONPATH": ""}),
    "no variables": run(python, env={}),
    "isolated": run([sys.executable, "-W", "error", "-Ic", which + "; import sys; assert sys.flags.isolated"]),
    "imports": run([sys.executable, "-c", "import jax; print(jax.grad(jax.numpy.square)(2.0))"]),
    "turned off": run(python, env={**os.environ, "MINI_JAX_ALIAS": "0"}),
    "another environment": run([other, "-c", which]),
    "not Python": run(["/usr/bin/env"], env={}),
}))
"""


def test_every_child_keeps_the_alias(tmp_path):
    ours, other = Environment(tmp_path / "ours", False), Environment(tmp_path / "other", False)
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    # mini_jax is found only in the parent's current folder.
    found = json.loads(ours.run("-m", "mini_jax", "-c", CHILDREN, WHICH, other.python, tmp_path, cwd=ROOT))
    special = {"own path": "customized\nours", "imports": "4.0", "turned off": "real", "another environment": "real"}
    assert found == dict.fromkeys(found, "ours") | special | {"not Python": ""}


@pytest.mark.parametrize(
    ("given", "options", "program"),
    [
        ("-I a.py -c", "-I", "a.py -c"),
        ("-X dev -uEm pip -I", "-X dev -uE", "-m pip -I"),
        ("-Werror -E -c pass", "-Werror -E", "-c pass"),
        *[(given, None, None) for given in ("a.py -I", "-WError a.py", "-I -S a.py", "-I --version", "-I", "-c -E")],
    ],
)
def test_a_python_that_ignores_its_variables_goes_through_the_launcher(given, options, program):
    python = sys.executable
    want = options and [python, *options.split(), "-c", _children._LAUNCH, str(ROOT), *program.split()]
    assert _children._through_launcher([python, *given.split()]) == want


LIGHT = f"""
import sys
before = set(sys.modules)
assert not before & {{"mini_jax", "numpy", "typing", "re"}}
{WHICH}
assert "mini_jax" not in sys.modules
"""
USES = """
import importlib.metadata, os, sys
print(importlib.metadata.version("jax"), "mini_jax" in sys.modules)
from jax.numpy import square
import jax
print(jax.grad(square)(2.0), jax.__name__, "PYTHONPATH" in os.environ)
"""


def test_the_switch(tmp_path):
    env = Environment(tmp_path, True)
    before = set(env.site.glob("*"))
    assert env.run("-c", WHICH) == "real"
    assert env.run("-m", "mini_jax", "--enable") == f"Enabled: `import jax` means mini_jax in {tmp_path}."
    assert env.run("-c", LIGHT) == env.run("-I", "-c", WHICH) == "ours"
    assert env.run("-c", USES) == f"{JAXLIB_VERSION} False\n4.0 jax False"
    assert env.run("-c", WHICH, MINI_JAX_ALIAS="0") == "real"

    (env.site / "installed.pth").rename(env.site / "uninstalled")
    (env.site / "mini_jax").mkdir()
    assert env.run("-c", f"import jax; {WHICH}") == "real"
    (env.site / "mini_jax").rmdir()
    (env.site / "uninstalled").rename(env.site / "installed.pth")

    assert env.run("-m", "mini_jax", "--disable").startswith("Disabled")
    assert env.run("-c", WHICH) == "real"
    assert set(env.site.glob("*")) - {env.site / "__pycache__"} == before and not list(env.site.glob("__pycache__/*"))


def test_a_read_only_environment(tmp_path, monkeypatch):
    def refuse(path, content):  # Permissions do not stop root.
        raise OSError(30, "Read-only file system", str(path))

    monkeypatch.setattr(_switch.sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setattr(Path, "write_bytes", refuse)
    with pytest.raises(SystemExit, match=f"cannot write to {tmp_path}: Read-only file system"):
        launcher._main(["--enable"])
    assert not list(tmp_path.iterdir()) and _switch.status().startswith("Disabled")
