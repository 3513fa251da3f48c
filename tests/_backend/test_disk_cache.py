import errno
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run_python

import mini_jax as jax
from mini_jax._backend import disk_cache
from mini_jax._base import config
from mini_jax._xla import compiler

pytestmark = pytest.mark.usefixtures("stores_every_executable")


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


def test_the_cap_holds_for_many_small_entries_and_abandoned_drafts(folder):
    folder.mkdir(mode=0o700)
    (folder / "tmpabandoned.part").write_bytes(bytes(50_000))
    (folder / "notes.txt").write_text("not ours")
    with config.compilation_cache_max_size(100_000):
        for i in range(1500):
            disk_cache.store(disk_cache.key_for(str(i), jax.devices()[:1], {}), bytes(300))
    assert 90_000 < sum(path.stat().st_size for path in folder.iterdir()) < 110_000
    assert [path.name for path in folder.glob("*.*")] == ["notes.txt"]


@pytest.mark.parametrize(("name", "other"), [("JAXLIB_VERSION", "0.0.1"), ("processor", lambda: "Z80")])
def test_another_jaxlib_or_processor_costs_one_compile(folder, compiles, monkeypatch, name, other):
    run()
    monkeypatch.setattr(disk_cache, name, other)
    run(), run()
    assert len(compiles) == 2


def test_an_entry_under_another_name_or_one_that_xla_refuses(folder, compiles):
    run(1), run(2)
    first, second = folder.iterdir()
    second.write_bytes(first.read_bytes())
    disk_cache.store(first.name, b"no executable")
    run(1), run(2), run(1), run(2)
    assert len(compiles) == 4


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_a_folder_that_refuses_writes_is_still_read(folder, compiles, monkeypatch, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    run()
    monkeypatch.setattr(tempfile, "mkstemp", refuse)  # Permissions would not stop root.
    monkeypatch.setattr(os, "utime", refuse)
    run(), run(2)
    assert len(compiles) == 2 and len(list(folder.iterdir())) == 1


def test_a_folder_that_vanishes(folder, compiles):
    run()
    shutil.rmtree(folder.parent)
    run(), run()
    assert len(compiles) == 2


def test_another_users_folder_is_not_used(folder, compiles, monkeypatch):
    run()
    monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    run(), run(2)
    assert len(compiles) == 3 and len(list(folder.iterdir())) == 1


def test_without_a_home_nothing_is_written(tmp_path, compiles, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    with config.compilation_cache_dir(None):
        run()
    assert not list(tmp_path.iterdir())


CHILD = """
import os, resource, mini_jax as jax
{}
for shift in range({}):
    assert jax.jit(lambda x: x + shift)(2.0) == 2 + shift
"""


def in_child(folder, setup="", programs=1):
    return run_python(code=CHILD.format(setup, programs), JAX_COMPILATION_CACHE_DIR=folder.parent)


def test_a_full_disk_leaves_nothing_behind(folder):
    done = in_child(folder, "resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))")
    assert (done.returncode, done.stderr, list(folder.iterdir())) == (0, "", [])


def test_a_killed_writer_and_then_several_at_once(folder):
    killed = in_child(folder, "os.replace = lambda draft, _: (os.truncate(draft, 99), os.kill(os.getpid(), 9))")
    assert killed.returncode == -9 and [path.suffix for path in folder.iterdir()] == [".part"]
    with ThreadPoolExecutor(3) as pool:
        writers = list(pool.map(lambda _: in_child(folder, programs=4), range(3)))
    reader = in_child(folder, "jax._xla.compiler.compile_text = None", programs=4)
    assert [(done.returncode, done.stderr) for done in (*writers, reader)] == [(0, "")] * 4


def test_a_long_program_is_stored_before_python_exits(folder):
    code = """
        import functools, mini_jax as jax
        jax.monitoring.register_event_listener(print)
        jax.jit(lambda x: functools.reduce(lambda y, i: y + x, range(2000), x))(1.0)
    """
    printed = [run_python(code=code, JAX_COMPILATION_CACHE_DIR=folder).stdout for _ in range(2)]
    assert "cache_misses" in printed[0] and "cache_hits" in printed[1]
