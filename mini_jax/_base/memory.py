"""Refusing what cannot fit in this machine's memory.

In a container, or where Linux overcommits, such an allocation succeeds, and the process is killed as it is filled.
"""

import contextlib
import functools
import math
import re
from pathlib import Path

from mini_jax._base import errors
from mini_jax._xla import JaxRuntimeError

# Only programs with an array of this many elements are checked.
LARGE = 2**20

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


@functools.cache
def capacity() -> float:
    """Returns the bytes of memory and swap that this process could ever have, or infinity if that is not known."""
    try:
        kilobytes = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/meminfo").read_text()))
    except OSError:
        return math.inf
    limits = [1024 * float(kilobytes.get("MemTotal", math.inf))]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No limit is written as "max".
            limits.append(int(Path(path).read_text()))
    return min(limits) + 1024 * int(kilobytes.get("SwapTotal", 0))


def exhausted(what: str, size: int) -> Exception:
    """Returns the error for something that takes more than `capacity()`, of the class that XLA would raise."""
    message = f"{what} needs {size / 2**30:,.1f} GiB, but there are only {capacity() / 2**30:,.1f} GiB."
    return errors.located(JaxRuntimeError(f"RESOURCE_EXHAUSTED: Out of memory. {message}"))
