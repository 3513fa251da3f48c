"""What a forked process may do with XLA, whose threads stayed behind in its parent.

The child starts a CPU client of its own. But all clients share the compiler's threads, so it can compile and run
programs only if its parent never has. A thread that is still starting may hold a lock that all of XLA needs, so a fork
first waits until the client's threads are asleep.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

inherited: dict[Any, str] = {}  # The platform of each client that was started before this process was forked.
_compiled_in: set[int] = set()  # The process, this one or an ancestor, that has compiled a program.
_xla_threads: set[Path] = set()
_TASKS = Path("/proc/self/task")
_LONGEST_WAIT = 5  # Seconds.


class ForkError(RuntimeError):
    """A forked process asked for something that would wait for its parent's threads for ever."""


def refusal(why: str) -> ForkError:
    return ForkError(
        f"{why}, and XLA's threads do not survive a fork. Start processes with multiprocessing.get_context('spawn') "
        "or 'forkserver', or use only NumPy in them."
    )


def in_child(action: Callable[[], Any]) -> None:
    """Has `action` called in each child, as soon as it has been forked."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def hold(lock: Any) -> None:
    """Takes a lock for the time of each fork, so that no child finds it held by a thread that is gone."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@contextlib.contextmanager
def starting_threads() -> Iterator[None]:
    """Notes the threads that a client starts, on a system that lists them."""
    before = set(_TASKS.glob("*"))
    yield
    _xla_threads.update(set(_TASKS.glob("*")) - before)


def _is_busy(thread: Path) -> bool:
    try:
        return (thread / "stat").read_bytes().rpartition(b") ")[2][:1] in b"RD"
    except OSError:  # It has ended, or is the parent's.
        return False


def _wait_for_threads() -> None:
    deadline, calm = time.monotonic() + _LONGEST_WAIT, 0
    while _xla_threads and not _compiled_in and calm < 2:  # In one look, a thread may wake another that was just seen.
        calm = 0 if any(map(_is_busy, _xla_threads)) else calm + 1
        if time.monotonic() > deadline:
            _compiled_in.add(os.getpid())  # The child will refuse rather than hang.
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_threads)


def abandon(clients: dict[str, Any]) -> None:
    """Notes that these clients are the parent's."""
    for platform, client in clients.items():
        inherited[client] = platform
        # Freeing it, even at exit, would wait for its threads. Python never collects a cycle through a NumPy array.
        holder = np.empty(2, object)
        holder[0], holder[1] = client, holder


def require_own(device: Any) -> None:
    if inherited and device.client in inherited:
        raise refusal(f"{device!r} belongs to the parent process")


def require_compiler(device: Any) -> None:
    """Raises unless this process can compile and run programs on a device."""
    _compiled_in.add(os.getpid())
    if len(_compiled_in) > 1:
        raise refusal("This needs a compiled program, but the parent process has already used XLA's compiler")
    require_own(device)


def wait_for(buffer: Any) -> None:
    """`block_until_ready`, unless nobody is left to compute the buffer."""
    if inherited and not buffer.is_ready() and buffer._sharding._devices[0].client in inherited:
        raise refusal("The parent process had not finished computing this array")
    buffer.block_until_ready()
