"""Executables kept on disk between runs. Any fault here costs a compile and nothing else."""

import contextlib
import functools
import hashlib
import importlib
import os
import platform
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mini_jax._base import config
from mini_jax._xla import JAXLIB_VERSION, compiler
from mini_jax.version import __version__

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_FAULTS = OSError, RuntimeError  # The second is how some versions of platformdirs say that there is no home folder.


@functools.cache
def processor() -> str:
    """Identifies the instruction set that CPU executables are compiled for."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        fields = ("model name", "flags", "Features", "CPU part")
        return "".join(sorted({line for line in lines if line.startswith(fields)}))
    return f"{platform.machine()} {platform.processor()} {platform.node()}"


def key_for(text: str, devices: tuple, options: Mapping[str, Any]) -> str:
    """Returns a name that changes with anything that could change the machine code."""
    device = devices[0]
    target: tuple = (device.platform, device.device_kind, device.client.platform_version, processor())
    if device.platform != "cpu":  # An accelerator's code may depend on the other chips, and on its place among them.
        target += (device.client.device_count(), [(each.id, getattr(each, "coords", None)) for each in devices])
        target += (compiler.fingerprint(devices),)
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    setting = (__version__, JAXLIB_VERSION, target, flags, sorted(options.items()))
    return hashlib.sha256(f"{setting!r}\n{text}".encode()).hexdigest()


def _folder() -> Path | None:
    """Returns the cache's folder, unless it is off or someone else could put machine code there."""
    if not config.enable_compilation_cache.value or config.compilation_cache_max_size.value == 0:
        return None
    chosen = config.compilation_cache_dir.value
    if chosen and "://" in chosen:  # A bucket, meant for JAX.
        chosen = None
    if chosen:
        folder = Path(os.path.expanduser(chosen), "mini_jax")
    else:
        folder = importlib.import_module("platformdirs").user_cache_path("mini_jax")
    if folder.parts[0].startswith("~"):  # There is no home folder, as in a container with an unlisted user.
        return None
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    is_shared = hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022)
    return None if is_shared else folder


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def load(key: str) -> bytes | None:
    """Returns the stored executable, if there is one and it is intact."""
    with contextlib.suppress(*_FAULTS):
        if folder := _folder():
            data = (folder / key).read_bytes()
            checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
            if checksum == _checksum(key, payload):
                with contextlib.suppress(OSError):
                    os.utime(folder / key)  # Marks it as recently used.
                return payload
    return None


def store(key: str, payload: bytes) -> None:
    if len(payload) < config.persistent_cache_min_entry_size_bytes.value:
        return
    with contextlib.suppress(*_FAULTS):
        if folder := _folder():
            descriptor, draft = tempfile.mkstemp(dir=folder, suffix=".part")
            try:
                with open(descriptor, "wb") as file:
                    file.write(_checksum(key, payload) + payload)
                os.replace(draft, folder / key)
            finally:
                Path(draft).unlink(missing_ok=True)
            # Listing a full cache is slow, so it is done about once per 1/64 of its size written.
            limit = config.compilation_cache_max_size.value
            if limit > 0 and int(key[:8], 16) / 2**32 < 64 * len(payload) / limit:
                _evict(folder, limit)


def _evict(folder: Path, limit: int) -> None:
    """Deletes the least recently used entries beyond `limit` bytes."""
    entries = []
    for path in [*folder.glob("[0-9a-f]" * 64), *folder.glob("tmp*.part")]:
        with contextlib.suppress(OSError):  # Another process may be evicting too.
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
