"""`PartitionSpec`."""

import enum
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from mini_jax._sharding.mesh import as_names


class _Unconstrained:
    def __repr__(self) -> str:
        return "UNCONSTRAINED"

    def __reduce__(self) -> str:
        return "UNCONSTRAINED"


UNCONSTRAINED = _Unconstrained()
NO_AXES: frozenset[Any] = frozenset()


def _entry(given: Any) -> Any:
    names = as_names(given)
    if len(names) > 1 and any(name is None or name is UNCONSTRAINED or as_names(name) != (name,) for name in names):
        raise ValueError(f"A PartitionSpec's entry is None, an axis name or a flat tuple of names, not {given!r}.")
    return names if len(names) > 1 else names[0] if names else None


class UnreducedKind(enum.Enum):
    """How the blocks along an unreduced axis combine. Only `sum` is supported."""

    sum = 1
    max = 2
    min = 3


def require_sum(kind: UnreducedKind | None) -> None:
    if kind not in (None, UnreducedKind.sum):
        raise NotImplementedError(f"unreduced_kind={kind} is not supported: only a sum can be left unfinished.")


def _axis_set(given: Any, name: str) -> frozenset[Any]:
    if not isinstance(given, set | frozenset):
        raise TypeError(f"{name} takes a set of mesh axes, such as {{'x'}}, not {given!r}.")
    if None in given:
        raise ValueError(f"{name} holds the names of mesh axes, and None is not one.")
    return frozenset(given)


class PartitionSpec:
    """For each dimension of an array, the mesh axes that split it: a name, a tuple from major to minor, or None.

    Dimensions left out at the end are not split. `UNCONSTRAINED` leaves one to the compiler.

    Args:
        unreduced: Axes along which each device holds one term of a sum, which is the array's value.
        reduced: Axes along which each device holds the value itself, but its gradient is left unreduced.
    """

    __slots__ = ("_entries", "reduced", "unreduced")
    UNCONSTRAINED = UNCONSTRAINED
    unreduced: frozenset[Any]
    reduced: frozenset[Any]
    _entries: tuple[Any, ...]

    # Not `__init__`, which JAX's pickles do not call.
    def __new__(
        cls, *partitions: Any, unreduced: Any = NO_AXES, reduced: Any = NO_AXES, unreduced_kind: Any = None
    ) -> "PartitionSpec":
        if unreduced_kind is not None:
            require_sum(unreduced_kind)
        spec = super().__new__(cls)
        spec._entries, spec.unreduced, spec.reduced = tuple(map(_entry, partitions)), NO_AXES, NO_AXES
        if unreduced or reduced:
            spec.unreduced = _axis_set(unreduced or NO_AXES, "unreduced")
            spec.reduced = _axis_set(reduced or NO_AXES, "reduced")
            if twice := (spec.unreduced & spec.reduced) | (spec.unreduced | spec.reduced).intersection(axes_in(spec)):
                raise ValueError(f"In {spec}, each of {set(twice)} must either split, or be unreduced, or be reduced.")
        return spec

    def update(self, **changes: Any) -> "PartitionSpec":
        """Returns this spec with other `partitions`, `unreduced` or `reduced` axes."""
        partitions = changes.pop("partitions", self._entries)
        return PartitionSpec(*partitions, **{"unreduced": self.unreduced, "reduced": self.reduced} | changes)

    @property
    def unreduced_kind(self) -> UnreducedKind | None:
        return UnreducedKind.sum if self.unreduced else None

    @property
    def partitions(self) -> tuple[Any, ...]:
        return self._entries

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        return self._entries[index]

    def index(self, value: Any) -> int:
        return self._entries.index(_entry(value))

    def count(self, value: Any) -> int:
        return self._entries.count(_entry(value))

    def __add__(self, other: Iterable[Any]) -> "PartitionSpec":
        if not isinstance(other, PartitionSpec):
            other = self._from_entries(other)
        return PartitionSpec(
            *self, *other, unreduced=self.unreduced | other.unreduced, reduced=self.reduced | other.reduced
        )

    def __radd__(self, other: Iterable[Any]) -> "PartitionSpec":
        return self._from_entries(other) + self

    def _from_entries(self, entries: Iterable[Any]) -> "PartitionSpec":
        if self.unreduced or self.reduced:
            raise TypeError(f"{self} says more than its entries, so it can be joined only to another PartitionSpec.")
        return PartitionSpec(*entries)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, PartitionSpec):
            return (self._entries, self.unreduced, self.reduced) == (other._entries, other.unreduced, other.reduced)
        is_plain = not (self.unreduced or self.reduced)
        return is_plain and isinstance(other, tuple) and self._entries == tuple(map(_entry, other))

    def __hash__(self) -> int:
        return hash(self._entries)

    def _sets(self) -> dict[str, frozenset[Any]]:
        return {name: axes for name, axes in (("unreduced", self.unreduced), ("reduced", self.reduced)) if axes}

    def __reduce__(self) -> tuple:
        return functools.partial(PartitionSpec, **sets) if (sets := self._sets()) else PartitionSpec, self._entries

    def __repr__(self) -> str:
        sets = [f"{name}={{{', '.join(sorted(map(repr, axes)))}}}" for name, axes in self._sets().items()]
        return f"P({', '.join([*map(repr, self._entries), *sets])})" if sets else f"P{self._entries}"


def padded(spec: PartitionSpec, ndim: int) -> tuple[Any, ...]:
    """Returns exactly `ndim` entries."""
    return (spec._entries + (None,) * ndim)[:ndim]


def axes_by_dim(spec: PartitionSpec, ndim: int) -> list[tuple[Any, ...]]:
    """Returns the mesh axes that split each of `ndim` dimensions."""
    return [() if entry is UNCONSTRAINED else as_names(entry) for entry in padded(spec, ndim)]


def axes_in(spec: PartitionSpec) -> list[Any]:
    """Returns every mesh axis that splits a dimension."""
    return [name for names in axes_by_dim(spec, len(spec)) for name in names]


def axes_named(spec: PartitionSpec) -> list[Any]:
    """Returns those, and the unreduced and reduced ones."""
    return [*axes_in(spec), *spec.unreduced, *spec.reduced]


def restricted(spec: PartitionSpec, axes: Collection[Any], ndim: int) -> PartitionSpec:
    """Returns the spec of `ndim` entries that keeps only these axes."""
    entries = [[name for name in names if name in axes] for names in axes_by_dim(spec, ndim)]
    return PartitionSpec(*entries, unreduced=spec.unreduced.intersection(axes), reduced=spec.reduced.intersection(axes))


def with_entry(spec: PartitionSpec, dim: int, entry: Any) -> PartitionSpec:
    """Returns the spec for an array with one more dimension, at `dim`."""
    return spec.update(partitions=(*padded(spec, dim), entry, *spec[dim:]))


def for_cotangent(spec: PartitionSpec) -> PartitionSpec:
    """Returns how the cotangent of an array lies: unreduced and reduced axes change places."""
    return spec.update(unreduced=spec.reduced, reduced=spec.unreduced)
