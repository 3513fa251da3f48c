"""The nested groups by which JAX 0.11 and later say which operands of a `scan` are constants, carry and rows."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any


class FlatTree:
    """A tuple whose `elts` are values or further such tuples. Its length and iteration are those of the values."""

    def __init__(self, elts: Iterable[Any]) -> None:
        self.elts = tuple(elts)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(item if type(item) is FlatTree else [item] for item in self.elts)

    def __len__(self) -> int:
        return len(self.vals)

    @property
    def vals(self) -> tuple[Any, ...]:
        return tuple(iter(self))

    def unpack(self) -> tuple[Any, ...]:
        return self.elts

    def update(self, vals: Iterable[Any]) -> "FlatTree":
        """Returns the same groups with other values."""
        remaining = iter(vals)
        return FlatTree([item.update(remaining) if type(item) is FlatTree else next(remaining) for item in self.elts])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FlatTree) and self.elts == other.elts

    def __hash__(self) -> int:
        return hash(self.elts)

    def __repr__(self) -> str:
        return repr(self.elts)


def pack(groups: Iterable[FlatTree]) -> FlatTree:
    return FlatTree(groups)


def nones(count: int) -> FlatTree:
    return FlatTree([None] * count)
