import gc
import os
import tempfile

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_ENABLE_CHECKS", "1")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # Tests leave the user's own cache alone.
    _cache = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name

import mini_jax

STORED_FROM = "jax_persistent_cache_min_compile_time_secs"
mini_jax.config.update(STORED_FROM, 1.0)  # Storing every executable adds a fifth to the time of compiling it.


@pytest.fixture
def stores_every_executable():
    """Gives the disk cache its default back."""
    mini_jax.config.update(STORED_FROM, 0.0)
    yield
    mini_jax.config.update(STORED_FROM, 1.0)


def pytest_collection_finish():
    gc.freeze()  # The tables of cases live to the end, and every later collection would walk them.


@pytest.fixture
def x64():
    with mini_jax.enable_x64():
        yield


@pytest.fixture(params=["host", "xla"])
def tier(request):
    """Runs a test with small eager operations on the host, and again with all of them compiled."""
    with mini_jax._base.config.eager_on_host(request.param == "host"):
        yield request.param


@pytest.fixture
def mesh():
    """A mesh of 2 by 2 devices, whose axes "x" and "y" are left to the compiler."""
    return mini_jax.make_mesh((2, 2), ("x", "y"), (mini_jax.sharding.AxisType.Auto,) * 2)


@pytest.fixture
def explicit_mesh():
    """The same with explicit axes, made current."""
    with mini_jax.set_mesh(mesh := mini_jax.make_mesh((2, 2), ("x", "y"))):
        yield mesh


def pytest_unconfigure():
    if "_cache" in globals():
        _cache.cleanup()


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="Runs tests of scale at their full size.")


@pytest.fixture
def scale(request):
    """Chooses between a size that is quick and the one that `make test-scale` uses."""
    return lambda quick, full: full if request.config.getoption("--full-size") else quick
