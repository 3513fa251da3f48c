"""What a kernel gets of the GPU: how many threads, and how many steps of its loops are loaded ahead."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from mini_jax._sharding.devices import default_placement
from mini_jax.experimental.pallas._triton.writer import Demand, NeedsLoop, Writer

# The KiB of shared memory that a step can have, by compute capability. Other GPUs from 8.0 on have at least 99.
_SHARED = {"8.0": 163, "8.7": 163, "9.0": 227, "10.0": 227, "10.3": 227}
_RESERVE = 4096  # Bytes, for the partial results of reductions.


def compute_capability() -> str:
    """Returns that of the default device, or an H100's if that is not NVIDIA's."""
    placement = default_placement()
    return placement.device.compute_capability if placement.platform == "cuda" else "9.0"


def _total(demands: Iterable[Demand]) -> int:
    return sum({x.value.name: x.value.held_bytes for x in demands}.values())


def _shared_bytes(demands: Sequence[Demand], stages: int) -> int:
    """Estimates, from above, the most shared memory that is in use at once.

    A product's factor is there from when it is made until its last use, and throughout a loop that it enters. A loop
    with a product also holds the loads of its next steps. Beside those, one value at a time changes threads.
    """
    factors, needs = [x for x in demands if x.role == "factor"], [0]
    for now in (x for x in demands if x.role != "load"):
        held = [
            x for x in factors
            if x.value.birth < now.time <= x.time or any(x.value.birth < loop for loop in x.loops if loop in now.loops)
        ]  # fmt: skip
        pipelined = {x.loops[-1] for x in factors if x.loops}.intersection(now.loops)
        ahead = _total(x for x in demands if x.role == "load" and pipelined.intersection(x.loops[-1:]))
        if now.role == "result":  # It changes threads once the products are over.
            needs.append(now.value.held_bytes)
        else:
            needs.append(_total(held) + (stages - 1) * ahead + now.value.held_bytes * (now.role == "exchange"))
    return max(needs) + _RESERVE


def launch_options(w: Writer, params: Any) -> dict[str, int]:
    """Returns `num_warps` and `num_stages`. There are fewer stages than asked for if shared memory holds no more."""
    if float(capability := compute_capability()) < 8:
        raise NeedsLoop(f"Triton needs a GPU of compute capability 8.0 or more, and this one has {capability}.")
    warps = (params and params.num_warps) or (4 if w.largest <= 2**14 else 8)
    stages, shared = (
        3 if params is None or params.num_stages is None else params.num_stages,
        _SHARED.get(capability, 99),
    )
    for count in range(max(stages, 1), 0, -1):
        if (needed := math.ceil(_shared_bytes(w.demands, count) / 1024)) <= shared:
            return {"num_warps": warps, "num_stages": count}
    raise NeedsLoop(f"It may need {needed} KiB of shared memory, and there are {shared}. Use smaller blocks.")
