"""Snapshots of device memory."""

import gzip
import os
from pathlib import Path

from mini_jax._sharding.devices import local_devices


def device_memory_profile(backend: str | None = None) -> bytes:
    """Returns a `pprof` profile of a platform's buffers and executables, by the Python stack that made each.

    A small array that has so far been used only eagerly on the CPU has no buffer, and is not in it.
    """
    return gzip.compress(local_devices(backend=backend)[0].client.heap_profile())


def save_device_memory_profile(filename: os.PathLike | str, backend: str | None = None) -> None:
    """Writes `device_memory_profile` to a file."""
    Path(filename).expanduser().write_bytes(device_memory_profile(backend))
