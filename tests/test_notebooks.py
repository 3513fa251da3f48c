"""The example notebooks, and what it is like to work in one."""

import os
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")


def outputs(notebook, folder, **options):
    """Runs a notebook in a new kernel, and returns each cell's outputs."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder)}
    nbclient.NotebookClient(notebook, timeout=300, kernel_name="python3", **options).execute(env=env, cwd=folder)
    return [cell.get("outputs", []) for cell in notebook.cells]


EXPECTED = {
    "quickstart": ["Array([0., 5., 0., 0.], dtype=float32)", "4000/4000", "Final loss: 0.0", "<details"],
    "debugging": [
        "encountered in sqrt",
        "At Cell In[2]:2 in drain()",
        "of a scan",
        "In the backward pass, for the operation at Cell In[4]:2",
        "index 5 is out of bounds for axis 0 with size 5",
        "p sums to 1.25",
        "tokens was int32[3] and is now int32[2]",
    ],
    "sharding": ["8 cpu devices", "CPU 6,7", "Final loss: 0.000", "Total heat: 3.00"],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_an_example_runs(name, tmp_path):
    notebook = nbformat.read(ROOT / "examples" / f"{name}.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Notebooks are stored without their outputs."
    shown = [output for cell in outputs(notebook, tmp_path) for output in cell]
    text = "".join(output.get("text") or "".join(output.data.values()) for output in shown)
    assert [part for part in EXPECTED[name] if part not in text] == []
    assert any("image/png" in output.get("data", ()) for output in shown)


SETUP = """
import gc, signal, sys, time, weakref
import mini_jax as jax, mini_jax.numpy as jnp
from mini_jax._backend.executable import Executable
from mini_jax._core.tracing import Trace
def executables():
    gc.collect()
    return sum(type(x) is Executable for x in gc.get_objects())
"""
DEFINE = """
@jax.jit
def f(x):
    return jax.lax.fori_loop(0, 3, lambda i, y: 2 * y, x)
f(1.0), jax.grad(f)(1.0), jax.vmap(f)(jnp.ones(2))
print(executables())
"""
INTERRUPTS = [
    "jax.jit(jax.vmap(lambda x: signal.raise_signal(signal.SIGINT) or time.sleep(9), axis_name='i'))(jnp.ones(2))",
    # At the worst moment, which is just as the trace is about to be taken down.
    """
def interrupt(frame, event, arg):
    if frame.f_code is Trace.__exit__.__code__:
        raise KeyboardInterrupt
sys.setprofile(interrupt)
jax.jit(lambda x: x)(1)
""",
]
USE = "print(jnp.ones(1) + 1, f(1.0), jax.grad(f)(1.0))"


def test_cells_that_are_run_again_or_interrupted(tmp_path):
    sources = [SETUP, DEFINE, DEFINE, INTERRUPTS[0], USE, INTERRUPTS[1], USE]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    _, first, second, *rest = outputs(notebook, tmp_path, allow_errors=True)
    assert int(second[0].text) == int(first[0].text) > 0
    assert [cell[-1].ename for cell in rest[::2]] == ["KeyboardInterrupt"] * 2
    assert [cell[0].get("text") for cell in rest[1::2]] == ["[2.] 8.0 8.0\n"] * 2
