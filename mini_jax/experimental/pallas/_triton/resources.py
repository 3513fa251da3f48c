"""How many threads a kernel gets, and how many steps of its loops are loaded ahead."""

import collections
from collections.abc import Sequence
from typing import Any

from mini_jax.experimental.pallas._triton.addresses import Memory
from mini_jax.experimental.pallas._triton.writer import NeedsLoop, Writer

_SHARED_BYTES = 227 * 1024


def launch_options(w: Writer, refs: Sequence[Memory], params: Any) -> dict[str, int]:
    """Returns `num_warps` and `num_stages`. There are fewer stages than asked for if shared memory holds no more."""
    loaded: collections.Counter[tuple] = collections.Counter()
    for ref in refs:
        for access in ref.accesses:
            loaded[access.loops] += access.size * (access.kind == "read" and bool(access.loops))
    if (room := _SHARED_BYTES - max(w.exchanged)) < 0:
        raise NeedsLoop(f"It needs {max(w.exchanged)} bytes of shared memory, of {_SHARED_BYTES}. Use smaller blocks.")
    warps = (params and params.num_warps) or (4 if w.largest <= 2**14 else 8)
    stages = 3 if params is None or params.num_stages is None else params.num_stages
    return {"num_warps": warps, "num_stages": max(min(stages, room // max([1, *loaded.values()])), 1)}
