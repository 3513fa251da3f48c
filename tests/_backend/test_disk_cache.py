import numpy as np
import pytest

import mini_jax as jax
from mini_jax._core import config
from mini_jax._xla import compiler


@pytest.fixture
def folder(tmp_path):
    with config.compilation_cache_dir(tmp_path), config.eager_on_host(True):
        yield tmp_path / "mini_jax"


@pytest.fixture
def compiles(monkeypatch):
    calls, compile_text = [], compiler.compile_text
    monkeypatch.setattr(compiler, "compile_text", lambda *args: calls.append(args) or compile_text(*args))
    return calls


def run(shift=1):
    """A new function each time, so that only the disk can have its executable."""
    assert jax.jit(lambda x: x + shift)(np.float32(2)) == 2 + shift


def test_an_equal_program_is_loaded(folder, compiles):
    run(), run()
    with jax.default_device(jax.devices()[1]):
        run()
    assert len(compiles) == 1 and folder.stat().st_mode & 0o077 == 0
    run(2)
    assert len(compiles) == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:999] + bytes([b[999] ^ 1]) + b[1000:]]
)
def test_damage_costs_one_compile(folder, compiles, damage):
    run()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    run(), run()
    assert len(compiles) == 2


def test_a_folder_that_others_can_write_is_not_used(folder, compiles):
    run()
    folder.chmod(0o777)
    run()
    assert len(compiles) == 2


def test_a_folder_that_cannot_exist_and_a_cache_that_is_off(folder, compiles):
    with config.enable_compilation_cache(False):
        run()
    assert not folder.exists()
    folder.write_text("a file")
    run()
    assert len(compiles) == 2


def test_the_least_recently_used_entries_go(folder, compiles):
    run(0.5)
    (entry,) = folder.iterdir()
    with config.compilation_cache_max_size(int(2.5 * entry.stat().st_size)):
        run(1.5), run(2.5), run(2.5)
        assert len(list(folder.iterdir())) == 2 and not entry.exists() and len(compiles) == 3
