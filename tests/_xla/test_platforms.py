"""Choosing a platform, with fake plugin packages that cannot start."""

import importlib.util

import pytest
from support import run_python

from mini_jax._xla import JAXLIB_VERSION, clients, discovery, plugins

USE = "import mini_jax as jax; print(jax.numpy.ones(2).sum(), jax.jit(abs)(-1), jax.default_backend())"

pytestmark = pytest.mark.skipif(
    bool(discovery.plugins()) or discovery.has_nvidia_gpu(), reason="a real accelerator is here"
)


def fake_cuda(root, version=JAXLIB_VERSION):
    (root / "jax_plugins/xla_cuda13").mkdir(parents=True)
    (root / "jax_plugins/xla_cuda13/__init__.py").write_text("import jax")
    (root / "jax_plugins/xla_cuda13/xla_cuda_plugin.so").write_text("not a library")
    (root / "jax_cuda13_plugin").mkdir()
    (root / "jax_cuda13_plugin/version.py").write_text(f"__version__ = {version!r}")
    return str(root)


@pytest.mark.parametrize(
    ("platforms", "reason"),
    [("cuda", "extra cuda13"), ("cpu,gpu", "extra cuda13"), ("tpu", "extra tpu"), ("abacus", "not a known platform")],
)
def test_a_requested_platform_must_start(platforms, reason):
    done = run_python(code=USE, JAX_PLATFORMS=platforms, TPU_LIBRARY_PATH=None)
    assert done.returncode == 1 and reason in done.stderr and "JAX_PLATFORMS" in done.stderr


@pytest.mark.parametrize(
    ("version", "reason"), [(JAXLIB_VERSION, "xla_cuda_plugin.so"), ("0.1.0", "same version of both")]
)
def test_a_broken_accelerator_warns_once_and_the_cpu_runs(tmp_path, version, reason):
    done = run_python(code=USE, JAX_PLATFORMS=None, PYTHONPATH=fake_cuda(tmp_path, version))
    assert done.stdout == "2.0 1 cpu\n" and done.stderr.count("RuntimeWarning") == 1 and reason in done.stderr


def test_asking_for_the_cpu_is_silent(tmp_path):
    done = run_python(code=USE, JAX_PLATFORMS="CPU", PYTHONPATH=fake_cuda(tmp_path))
    assert (done.stdout, done.stderr) == ("2.0 1 cpu\n", "")


def test_libtpu_is_not_loaded_unasked_without_chips(tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / "libtpu.so"))
    monkeypatch.setattr(discovery, "_PCI_DEVICES", tmp_path)
    (disk := tmp_path / "0000:00:04.0").mkdir()
    (disk / "vendor").write_text("0x1ae0\n")
    (disk / "class").write_text("0x010802\n")
    assert list(discovery.plugins()) == ["tpu"]
    monkeypatch.setattr(plugins, "start", pytest.fail)
    with pytest.warns(RuntimeWarning, match="no TPU chips"):
        assert clients.choose_default([]) == "cpu"


def test_xla_flags_set_the_device_count():
    flags = "--xla_force_host_platform_device_count=3"
    done = run_python(code="import mini_jax; print(mini_jax.device_count())", JAX_NUM_CPU_DEVICES=None, XLA_FLAGS=flags)
    assert done.stdout == "3\n"


@pytest.mark.skipif(importlib.util.find_spec("jax") is None, reason="needs the real jax")
@pytest.mark.parametrize("first", ["jax", "mini_jax"])
def test_side_by_side_with_the_real_jax(first):
    done = run_python(
        code=f"""
        import {first}, jax, mini_jax
        ours, theirs = (module.jit(lambda x: 2 * x) for module in (mini_jax, jax))
        for wide in (False, True, False):
            with jax.enable_x64(wide):
                for _ in range(2):
                    assert ours(1.5).dtype == "float32" and ours(1.5) == 3
                    assert theirs(1.5).dtype.itemsize == 4 + 4 * wide
                    assert ours(jax.numpy.float32(2)) == 4 and float(theirs(2.0)) == 4
        print(type(ours(1)).__module__.split(".")[0], isinstance(theirs(1), jax.Array))
        """
    )
    assert done.stdout == "mini_jax True\n", done.stderr
