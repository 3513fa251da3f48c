"""A kernel's call as StableHLO, for `ffi_call` and for users' own primitives."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter
from mini_jax._core.types import ShapedArray
from mini_jax._xla import kernels
from mini_jax.ffi._attributes import attributes

Order = tuple[int, ...]  # An array's axes, from the one that changes fastest in memory.


class Kernel(NamedTuple):
    """All that a call says besides its operands and the types of its results."""

    target: str
    config: str  # As an attribute: a dictionary, or a string for the untyped interface.
    operand_layouts: tuple[Order, ...]
    result_layouts: tuple[Order, ...]
    aliases: tuple[tuple[int, int], ...]  # Each operand whose memory a result takes over, and that result.
    has_side_effect: bool
    api_version: int
    extra: tuple[tuple[str, str], ...] = ()  # Further attributes of the call itself.

    def __str__(self) -> str:
        return f"{self.target}{self.config}"

    def write(self, emit: Emitter, operands: Sequence[Any], out: Sequence[ShapedArray]) -> list[Any]:
        if self.has_side_effect and emit.module.partitioned and emit.mesh.empty:
            raise NotImplementedError(
                f"The kernel {self.target} has a side effect, so on several devices it must be called inside shard_map."
            )
        kernels.prepare(self.target)
        text = syntax.custom_call(*self[:-1]) | dict(self.extra)
        return (emit.pinned if self.has_side_effect else emit.op)("stablehlo.custom_call", operands, list(out), text)


def orders(
    what: str, given: Sequence[Any] | None, avals: Sequence[ShapedArray], major_first: bool
) -> tuple[Order, ...]:
    """Returns the layout of each array's storage, which is row-major unless the user has given one."""
    given = [None] * len(avals) if given is None else given
    if len(given) != len(avals):
        raise ValueError(f"{what} must have {len(avals)} entries, one for each array, but has {len(given)}.")
    found = []
    for layout, aval in zip(given, avals):
        if layout is not None and (not hasattr(layout, "__iter__") or sorted(layout) != list(range(aval.ndim))):
            raise ValueError(f"{what} has {layout} for an array of type {aval}; a layout lists each axis once.")
        order = range(aval.ndim)[::-1] if layout is None else list(map(int, layout))[:: -1 if major_first else 1]
        found.append((*range(aval.ndim, aval.storage.ndim)[::-1], *order))
    return tuple(found)


def checked_aliases(
    aliases: Mapping[int, int] | None, ins: Sequence[ShapedArray], outs: Sequence[ShapedArray], layouts: Sequence[Any]
) -> tuple[tuple[int, int], ...]:
    """Returns the pairs of an operand and the result that overwrites it, which must be stored alike."""
    pairs = tuple(sorted((aliases or {}).items()))
    for i, o in pairs:
        if not (0 <= i < len(ins) and 0 <= o < len(outs)):
            raise ValueError(f"Operand {i} cannot become result {o}: there are {len(ins)} and {len(outs)} of them.")
        if not ins[i].matches(outs[o]) or layouts[0][i] != layouts[1][o]:
            raise ValueError(f"Operand {i} ({ins[i]}) can become result {o} ({outs[o]}) only in one type and layout.")
    if len({o for _, o in pairs}) < len(pairs):
        raise ValueError(f"A result can take over only one operand, but the aliases are {aliases}.")
    return pairs


def config_text(api_version: int, named: Mapping[str, Any], opaque: str | bytes | None) -> str:
    if api_version not in range(5):
        raise ValueError(f"The version of the custom call API is at most 4, not {api_version!r}.")
    if api_version < 4 and named:
        raise ValueError(f"Attributes such as {next(iter(named))} need version 4 of the custom call API.")
    if api_version == 4 and opaque is not None:
        raise ValueError("A configuration that is a string needs a version of the custom call API below 4.")
    return f"{{{attributes(named)}}}" if api_version == 4 else syntax.string(opaque or "")
