"""Repairs a thread after jaxlib has overflowed its recursion limit.

An exception that unwinds jaxlib's flattening never gives back the levels of recursion that it had taken. After a tree
that contains itself, the thread would have none left, and every later call would raise RecursionError.
"""

import ctypes
import threading
import traceback

_enter, leave = ctypes.pythonapi["Py_EnterRecursiveCall"], ctypes.pythonapi["Py_LeaveRecursiveCall"]
leave.restype = None

# A handler has no room to call Python, so it first calls `leave` this often. `settle` takes that back.
LOAN = 20
_MOST_LEVELS = 20_000  # Python 3.14 watches the stack instead of counting, so counting must stop somewhere.


def _room() -> int:
    """Returns how many more levels this thread may enter."""
    levels = 0
    try:
        while levels < _MOST_LEVELS:
            _enter(b"")
            levels += 1
    except RecursionError:
        pass  # There is no room for `contextlib.suppress`.
    for _ in range(levels):
        leave()
    return levels


def settle(error: BaseException | None) -> bool:
    """Returns whether an overflow caused the error, and if so gives the thread the room that a new one would have."""
    while error is not None and not isinstance(error, RecursionError):
        error = error.__cause__
    if error is None:
        for _ in range(LOAN):
            _enter(b"")
        return False
    for _ in range(5 * LOAN):  # Enough to start a thread.
        leave()
    full: list[int] = []
    fresh = threading.Thread(target=lambda: full.append(_room()))
    fresh.start()
    fresh.join()
    missing = full[0] - sum(1 for _ in traceback.walk_stack(None)) - _room()
    for _ in range(missing):
        leave()
    for _ in range(-missing):
        _enter(b"")
    return True
