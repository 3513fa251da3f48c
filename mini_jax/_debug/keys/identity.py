"""Which key each element of an array is, and where it has been used.

A key is told from another by where it was made, never by its bits: two keys from one seed are two keys.
"""

import dataclasses
import itertools
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax._base import errors, source
from mini_jax._core.array import ArrayImpl
from mini_jax._core.sharing import keeper_of
from mini_jax._core.types import Shape

_ADVICE = (
    "Give each use its own key from random.split or random.fold_in. If the repeat is meant, pass random.clone(key)."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """A draw or a split: its line, and then those of the calls, loops and branches that it lies in."""

    lines: tuple[source.Source, ...] = ()

    def within(self, line: source.Source | None) -> "Use":
        return self if line is None or line in self.lines else Use((*self.lines, line))

    def __str__(self) -> str:
        first, *outer = self.lines or [None]
        text = source.text(first) if first else ""
        called = "".join([f", from {source.describe(line)}" for line in outer])
        return source.describe(first) + called + (f"\n    {text}" if text else "")


def _reused(first: Use, second: Use, how: str = "") -> errors.KeyReuseError:
    error = errors.KeyReuseError(
        f"A random key is used twice{how}, which gives the same random bits twice.\n"
        f"  First at {first}\n  Again at {second}\n  {_ADVICE}"
    )
    vars(error)["_user_line"] = str(second)  # So that no third line is added.
    return error


class _Batch:
    """Keys that were made together. The numbers of two batches never overlap."""

    _serial = itertools.count()
    _SPAN = 2**32

    def __init__(self, size: int) -> None:
        self.start, self.uses = next(self._serial) * self._SPAN, np.full(size, None, object)

    def holds(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers >= self.start) & (numbers < self.start + self._SPAN)


class Keys(NamedTuple):
    """The identity of each element of an array of keys."""

    numbers: np.ndarray
    batches: tuple[_Batch, ...]
    is_broadcast: bool = False  # Then a key that it holds many times counts once, as one that a `vmap` closes over.

    @staticmethod
    def new(shape: Shape) -> "Keys":
        batch = _Batch(size := math.prod(shape))
        return Keys(np.arange(batch.start, batch.start + size).reshape(shape), (batch,))

    @staticmethod
    def among(sources: Sequence["Keys"], numbers: np.ndarray, is_broadcast: bool = False) -> "Keys":
        """Returns the keys of `sources` that have these numbers, and a new one for each negative number."""
        if (numbers < 0).any():
            sources = [*sources, Keys.new(numbers.shape)]
            numbers = np.where(numbers < 0, sources[-1].numbers, numbers)
        batches = dict.fromkeys([batch for keys in sources for batch in keys.batches])
        is_broadcast = is_broadcast or any(keys.is_broadcast for keys in sources)
        return Keys(numbers, tuple([batch for batch in batches if batch.holds(numbers).any()]), is_broadcast)

    def uses(self) -> np.ndarray:
        """Returns the `Use` of each element, or None."""
        found = np.full(self.numbers.shape, None, object)
        for batch in self.batches:
            own = batch.holds(self.numbers)
            found[own] = batch.uses[self.numbers[own] - batch.start]
        return found

    def record(self, uses: Any, where: Any = True) -> None:
        uses = np.broadcast_to(np.asarray(uses, object), self.numbers.shape)
        for batch in self.batches:
            own = batch.holds(self.numbers) & where
            batch.uses[self.numbers[own] - batch.start] = uses[own]


def is_used(uses: np.ndarray) -> np.ndarray:
    return np.asarray(np.not_equal(uses, np.array(None)))


def grouped(uses: np.ndarray) -> list[tuple[np.ndarray, Use]]:
    """Returns each `Use` in an array of them, after the mask of its elements."""
    return [(np.asarray(uses == use), use) for use in dict.fromkeys(uses.flat) if use is not None]


def spend(alternatives: Iterable[tuple[Keys, np.ndarray, Use]]) -> None:
    """Records uses of the keys under some masks, of which only one will happen. Raises if any is a second use."""
    alternatives = [(keys, np.broadcast_to(where, keys.numbers.shape), use) for keys, where, use in alternatives]
    for keys, where, use in alternatives:
        if first := next(filter(None, keys.uses()[where]), None):
            raise _reused(first, use, " (one line runs twice with it)" * (first.lines == use.lines))
        if not keys.is_broadcast and len(np.unique(numbers := keys.numbers[where])) < len(numbers):
            raise _reused(use, use, " (it is in an array of keys twice)")
    for keys, where, use in alternatives:
        keys.record(use, where)


_CONCRETE: dict[int, Keys] = {}  # By the id of a keeper, which an array of keys shares with the programs that hold it.


def keys_of(x: ArrayImpl, given: Keys | None = None) -> Keys:
    """Returns the identity of an array with a value. If it has none yet, it takes the `given` one or a new one."""
    if id(keeper := keeper_of(x)) not in _CONCRETE:
        _CONCRETE[id(keeper)] = given or Keys.new(x.shape)
        weakref.finalize(keeper, _CONCRETE.pop, id(keeper))
    return _CONCRETE[id(keeper)]
