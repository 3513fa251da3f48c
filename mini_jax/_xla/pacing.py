"""Keeping Python from running too far ahead of programs on several CPU devices.

jaxlib queues 32 calls on a device. A further one waits for room inside a thread of the pool that an earlier call's
collective needs. Neither can then go on, and after 40 seconds XLA ends the process.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from mini_jax._xla import JaxRuntimeError

MOST_AHEAD = 24
_calls = itertools.count(1)


def keep_pace(results: Sequence[Any]) -> None:
    """Counts a call that has given these buffers, and now and then waits for it."""
    if results and not next(_calls) % MOST_AHEAD:
        with contextlib.suppress(JaxRuntimeError):  # Whoever reads the result is told.
            results[0].block_until_ready()
