"""What indexing does about an index that is out of bounds when no `mode` says so: it warns, or raises on request.

Library code is checked like any other, so it passes a `mode` wherever it may index outside on purpose.
"""

from collections.abc import Sequence

from mini_jax import _ops as ops
from mini_jax._base import config, errors
from mini_jax._core.array import Array, to_array
from mini_jax._core.types import Shape
from mini_jax._debug.checks import failures
from mini_jax._debug.checks.detectors import Access, BadIndex, bad_index
from mini_jax._ops.index_parsing import Index


def check_windows(shape: Shape, used: Sequence[Access]) -> None:
    """Has `IndexError` raised, now or when the program runs, if a window sticks out. Call it under `check_bounds`."""
    failures.report(bad_index(failures.BoundsError, shape, used))


def check_index(shape: Shape, index: Index, outcome: str) -> None:
    """Checks an index that is not known to be inside. `outcome` says what becomes of one that is not."""
    if not (config.check_bounds.value or index.outside):
        return
    if index.outside:
        message = BadIndex(index.outside[0], shape)(index.outside[1])
        if config.check_bounds.value:
            raise errors.located(IndexError(message))
        errors.warn_once(f"{message} {outcome} Say so with mode=, or have it raise with check_bounds.", "index")
        return
    layout, used = index.layout, []
    for axis, (start, span) in enumerate(zip(index.starts, layout.spans)):
        if (isinstance(start, Array) and span is None) or (span and not span.known and span.size):
            width = (span.size - 1) * span.step + 1 if span else 1
            starts = start if isinstance(start, Array) else ops.convert(to_array(start), ops.index_dtype(*shape))
            used.append(Access(starts, axis, width, layout.wraps))
    failures.report(bad_index(failures.BoundsError, shape, used))
