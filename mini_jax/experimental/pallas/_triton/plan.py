"""From what a kernel touches: whether its steps may run at once, and what each array needs for the loop's results."""

from collections.abc import Sequence
from typing import NamedTuple

from mini_jax._base.util import omit
from mini_jax._core.types import Shape
from mini_jax.experimental.pallas._launch import Launch
from mini_jax.experimental.pallas._triton import independence
from mini_jax.experimental.pallas._triton.addresses import Memory
from mini_jax.experimental.pallas._triton.writer import NeedsLoop


class Use(NamedTuple):
    """How a kernel uses one array."""

    is_written: bool = False
    is_filled: bool = False  # Whether what it holds at first never matters.
    is_padded: bool = False  # Whether the part of a block beyond it is read back, so that this has to exist.
    is_fenced: bool = False  # Whether one thread may touch what another has touched in the same step.
    becomes: int | None = None  # The output that takes over its memory, after the last read.


def is_shown_independent(launch: Launch, refs: Sequence[Memory], grid: Shape | None) -> bool:
    """Whether the order of the steps is known not to matter. If not, raises unless the user has promised that."""
    has_locks = any(x.is_atomic and x.returns for ref in refs for x in ref.accesses)
    batch, is_shown = launch.grid[: launch.num_batched], True
    for i, (ref, name) in enumerate(zip(refs, launch.names)):
        if all(x.kind == "read" for x in ref.accesses):
            continue
        if any(size != 1 for size in omit(ref.block.batched, batch)):
            raise NeedsLoop(f"The elements of vmap's batch share {name}.")
        if independence.commute(ref.accesses) or independence.are_apart(ref.accesses, grid):
            continue
        if any(x.kind == "narrow" for x in ref.accesses):
            raise NeedsLoop(f"Several steps may update {name}, by an atomic that needs at least 32 bits.")
        if i >= launch.outputs.stop or (not has_locks and independence.surely_meet(ref.accesses, grid)):
            raise NeedsLoop(f"Several steps use the same elements of {name}, so their order matters.")
        if launch.triton is None:
            raise NeedsLoop(
                f"Several steps may touch the same elements of {name}. If their order does not matter, say so by "
                "passing compiler_params=pallas.triton.CompilerParams()."
            )
        is_shown = False
    return is_shown


def _can_hand_over(source: Memory, output: Memory, grid: Shape | None) -> bool:
    """Whether an output can be written over its input, without the input's ref seeing that."""
    if not source.accesses or not output.accesses:
        return not source.accesses
    last, first = source.accesses[-1], output.accesses[0]
    is_earlier = last.time < first.time and set(last.loops).isdisjoint(first.loops)
    only_reads = all(x.kind == "read" for x in source.accesses)
    return is_earlier and only_reads and independence.are_apart(source.accesses + output.accesses, grid)


def uses_of(launch: Launch, refs: Sequence[Memory], grid: Shape | None, is_shown: bool) -> list[Use]:
    """Returns how each array is used. `is_shown` is false if the steps are independent only by the user's promise."""
    uses, sources = [], dict(zip(launch.outputs, launch.aliases))
    for i, ref in enumerate(refs):
        accesses = ref.accesses
        is_written = any(x.kind != "read" for x in accesses)
        is_padded = is_written and any(x.returns and x.overhangs for x in accesses)
        is_new = i >= launch.outputs.start and sources.get(i) is None
        is_filled = is_new and not is_padded and independence.fill(accesses, grid, ref.block.array.shape)
        repeats = is_written and (len(accesses) > 1 or bool(accesses[0].loops) or accesses[0].returns)
        may_signal = not is_shown and any(x.is_atomic for x in accesses)  # It must follow all threads' stores.
        is_fenced = may_signal or (repeats and not independence.commute(accesses))
        uses.append(Use(is_written, is_filled, is_padded, is_fenced))
    for i, source in sources.items():
        if source is not None and not uses[i].is_padded and _can_hand_over(refs[source], refs[i], grid):
            uses[source] = uses[source]._replace(becomes=i)
            uses[i] = uses[i]._replace(is_fenced=uses[i].is_fenced or bool(refs[source].accesses))
    return uses
