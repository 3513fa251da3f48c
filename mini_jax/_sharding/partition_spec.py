"""`PartitionSpec`."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from mini_jax._sharding.mesh import as_names


class _Unconstrained:
    def __repr__(self) -> str:
        return "UNCONSTRAINED"

    def __reduce__(self) -> str:
        return "UNCONSTRAINED"


UNCONSTRAINED = _Unconstrained()


def _entry(given: Any) -> Any:
    names = as_names(given)
    if len(names) > 1 and any(name is None or name is UNCONSTRAINED or as_names(name) != (name,) for name in names):
        raise ValueError(f"A PartitionSpec's entry is None, an axis name or a flat tuple of names, not {given!r}.")
    return names if len(names) > 1 else names[0] if names else None


class PartitionSpec:
    """For each dimension of an array, the mesh axes that split it: a name, a tuple from major to minor, or None.

    Dimensions left out at the end are not split. `UNCONSTRAINED` leaves one to the compiler.
    """

    __slots__ = ("_entries",)
    UNCONSTRAINED = UNCONSTRAINED
    unreduced: frozenset[Any] = frozenset()
    reduced: frozenset[Any] = frozenset()
    _entries: tuple[Any, ...]

    # Not `__init__`, which JAX's pickles do not call.
    def __new__(cls, *partitions: Any, unreduced: Any = frozenset(), reduced: Any = frozenset()) -> "PartitionSpec":
        if unreduced or reduced:
            raise NotImplementedError("Unreduced and reduced axes are not supported. Use psum inside shard_map.")
        spec = super().__new__(cls)
        spec._entries = tuple(map(_entry, partitions))
        return spec

    def update(self, **changes: Any) -> "PartitionSpec":
        """Returns this spec with other `partitions`."""
        return PartitionSpec(*changes.pop("partitions", self._entries), **changes)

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
        return PartitionSpec(*self, *other)

    def __radd__(self, other: Iterable[Any]) -> "PartitionSpec":
        return PartitionSpec(*other, *self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, PartitionSpec):
            return self._entries == other._entries
        return isinstance(other, tuple) and self._entries == tuple(map(_entry, other))

    def __hash__(self) -> int:
        return hash(self._entries)

    def __reduce__(self) -> tuple:
        return PartitionSpec, self._entries

    def __repr__(self) -> str:
        return f"P{self._entries}"


def padded(spec: PartitionSpec, ndim: int) -> tuple[Any, ...]:
    """Returns exactly `ndim` entries."""
    return (spec._entries + (None,) * ndim)[:ndim]


def axes_by_dim(spec: PartitionSpec, ndim: int) -> list[tuple[Any, ...]]:
    """Returns the mesh axes that split each of `ndim` dimensions."""
    return [() if entry is UNCONSTRAINED else as_names(entry) for entry in padded(spec, ndim)]


def axes_in(spec: PartitionSpec) -> list[Any]:
    """Returns every mesh axis that a spec names."""
    return [name for names in axes_by_dim(spec, len(spec)) for name in names]


def restricted(spec: PartitionSpec, axes: Collection[Any], ndim: int) -> PartitionSpec:
    """Returns the spec of `ndim` entries that keeps only these axes."""
    return PartitionSpec(*[[name for name in names if name in axes] for names in axes_by_dim(spec, ndim)])


def with_entry(spec: PartitionSpec, dim: int, entry: Any) -> PartitionSpec:
    """Returns the spec for an array with one more dimension, at `dim`."""
    return PartitionSpec(*padded(spec, dim), entry, *spec[dim:])
