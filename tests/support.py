"""What the tests share: seeded data, and comparison with a NumPy reference."""

import inspect
import os
import socket
import subprocess
import sys
import textwrap
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import mini_jax as jax
from mini_jax._backend.executable import Executable
from mini_jax._core import dtypes
from mini_jax._core.array import to_array

TOLERANCE = {
    "bfloat16": 2e-2,
    "float16": 3e-3,
    "float32": 2e-5,
    "complex64": 2e-5,
    "float64": 1e-11,
    "complex128": 1e-11,
}


def data(*shape, dtype="float32", low=None, high=None, seed=0):
    """Returns the same values for the same arguments: normal floats, or uniform between `low` and `high`."""
    dtype = dtypes.as_dtype(dtype)
    rng, kind = np.random.default_rng(zlib.crc32(repr((shape, dtype.name, seed)).encode())), dtypes.kind(dtype)
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if kind in "iu":
        return np.asarray(rng.integers((-7 if kind == "i" else 0) if low is None else low, high or 8, shape)).astype(
            dtype
        )

    def draw():
        return rng.standard_normal(shape) if low is None else rng.uniform(low, high, shape)

    return np.asarray(draw() + 1j * draw() if kind == "c" else draw()).astype(dtype)


def edges(dtype="float32"):
    """Returns a dtype's awkward values: extremes, signed zeros, infinities and NaN, but no subnormals."""
    dtype = dtypes.as_dtype(dtype)
    if dtypes.kind(dtype) == "b":
        return np.array([False, True])
    if dtypes.kind(dtype) in "iu":
        low, high = int(dtypes.iinfo(dtype).min), int(dtypes.iinfo(dtype).max)
        return np.array(sorted({low, low + 1, max(low, -3), max(low, -1), 0, 1, 2, 7, high - 1, high}), dtype)
    return np.array([-np.inf, -2.5, -1, -0.5, -0.0, 0.0, 0.5, 1, 1.5, 3, 100, np.inf, np.nan]).astype(dtype)


def assert_close(got, want, tol=None):
    """Compares two pytrees leaf by leaf: shapes, then values, exactly for integers and to rounding for floats."""
    got, want = jax.tree.leaves(got), jax.tree.leaves(want) if isinstance(got, tuple | list | dict) else [want]
    assert len(got) == len(want)
    for x, y in zip(map(np.asarray, got), map(np.asarray, want)):
        assert x.shape == y.shape
        if dtypes.kind(x.dtype) in "fc":
            limit = TOLERANCE.get(x.dtype.name, 0.2) if tol is None else tol
            wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
            np.testing.assert_allclose(x.astype(wide), y.astype(wide), rtol=limit, atol=limit)
        elif x.dtype != dtypes.float0:
            np.testing.assert_array_equal(x, y)


def check(fun, reference, *args, tol=None, jit=True):
    """Compares `fun` with `reference` on NumPy arguments, eagerly and under `jit`. Returns the eager result."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        want = reference(*args)
    got = fun(*args)
    assert_close(got, want, tol)
    if jit:
        compiled = jax.jit(fun)(*args)
        assert_close(compiled, want, tol)
        assert [x.dtype for x in jax.tree.leaves(compiled)] == [x.dtype for x in jax.tree.leaves(got)]
    return got


def agree(use, *args, **options):
    """Checks that `use(xp, *args)` is the same for NumPy and for us."""
    return check(lambda *xs: use(jax.numpy, *xs), lambda *xs: use(np, *xs), *args, **options)


def run_as_on_gpu(fun, *args):
    """Returns the one result of the program that a GPU gets. Without a GPU, the CPU runs it."""
    if jax.default_backend() != "cpu":
        return np.asarray(jax.jit(fun)(*args))
    lowered = jax.jit(fun).trace(*args).lower(lowering_platforms=("cuda",))
    return np.asarray(Executable(lowered._lowering)([to_array(x) for x in args])[0])


def run_python(*args, code=None, cwd=None, **env):
    """Runs a fresh interpreter that can import mini_jax. A variable given as None is unset."""
    root = str(Path(jax.__file__).parent.parent)
    merged = {**os.environ, **env, "PYTHONPATH": os.pathsep.join(filter(None, [root, env.get("PYTHONPATH")]))}
    command = [sys.executable, *map(str, args), *(["-c", textwrap.dedent(code)] if code else [])]
    variables = {name: str(value) for name, value in merged.items() if value is not None}
    return subprocess.run(command, env=variables, cwd=cwd, capture_output=True, text=True, timeout=300)


def run_ranks(code, ranks=(0, 1)):
    """Runs code in processes of a job of two, which have two devices each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        env = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}", "JAX_NUM_PROCESSES": 2}
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda i: run_python(code=code, JAX_PROCESS_ID=i, JAX_NUM_CPU_DEVICES=2, **env), ranks))


def marked_line(fun):
    """Returns "file.py:N" for the line of a function that ends with `# here`."""
    lines, first = inspect.getsourcelines(fun)
    (offset,) = [i for i, line in enumerate(lines) if line.rstrip().endswith("# here")]
    return f"{os.path.basename(inspect.getsourcefile(inspect.unwrap(fun)))}:{first + offset}"
