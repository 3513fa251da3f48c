"""The part of a type that says how a value lies on a mesh and in which memory, and all that follows from it."""

import math
import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from mini_jax._base.config import remove_size_one_mesh_axis_from_type
from mini_jax._sharding.partition_spec import (
    NO_AXES,
    PartitionSpec,
    axes_by_dim,
    axes_in,
    for_cotangent,
    padded,
    require_sum,
    restricted,
    with_entry,
)
from mini_jax._sharding.shardings import MemorySpace, NamedSharding, check_divides, explicit_part, space_of
from mini_jax._xla import forks

Axes = frozenset[Hashable]
Splits = list[tuple[Any, ...]]  # For each dimension, the mesh axes that split it.

_interned: weakref.WeakValueDictionary[tuple, "MeshType"] = weakref.WeakValueDictionary()
_lock = threading.RLock()
forks.hold(_lock)


def typed_axes(mesh: Any, names: Iterable[Hashable]) -> Axes:
    """Returns those of a mesh's axes that types record: all, unless an option leaves out the ones of size 1."""
    if remove_size_one_mesh_axis_from_type.value:
        return frozenset([name for name in names if mesh.shape.get(name) != 1])
    return frozenset(names)


class _ManualAxes(NamedTuple):
    varying: Axes
    unreduced: Axes = NO_AXES
    reduced: Axes = NO_AXES


class ManualAxisType(_ManualAxes):
    """The manual mesh axes over which a value varies, is an unfinished sum, or has a gradient that is one."""

    __slots__ = ()

    def __new__(
        cls, varying: Any = NO_AXES, unreduced: Any = NO_AXES, reduced: Any = NO_AXES, unreduced_kind: Any = None
    ) -> Any:
        require_sum(unreduced_kind)
        sets = frozenset(varying), frozenset(unreduced), frozenset(reduced)
        if len(NO_AXES.union(*sets)) < sum(map(len, sets)):
            raise ValueError(
                f"An axis is varying, unreduced or reduced, but only one of those: {list(map(set, sets))}."
            )
        return super().__new__(cls, *sets)

    unreduced_kind = PartitionSpec.unreduced_kind

    def update(self, **changes: Any) -> "ManualAxisType":
        return ManualAxisType(**self._asdict() | changes)

    def invarying(self, mesh: Any) -> Axes:
        """Returns a mesh's manual axes along which every device has the same value."""
        return frozenset(mesh.manual_axes).difference(*self)


_INVARIANT = ManualAxisType()


def _manual(varying: Axes, unreduced: Axes, reduced: Axes) -> ManualAxisType:
    """A reduced value may come to vary, or to be a term. But terms mean nothing beside a value that varies."""
    if clash := varying & unreduced:
        raise TypeError(
            f"A value that is unreduced over {set(clash)} cannot be combined with one that varies there. "
            "Sum the first with psum, or make terms of the second with pcast(..., to='unreduced')."
        )
    return ManualAxisType(varying, unreduced, reduced - varying - unreduced)


class MeshType:
    """How a value lies on a mesh. It is interned, so `is` compares two."""

    __slots__ = ("__weakref__", "explicit", "manual", "memory", "reduced", "unreduced", "varying")
    explicit: Any  # The sharding over explicit axes, or None if it names none.
    manual: ManualAxisType
    varying: Axes  # `manual.varying`
    unreduced: Axes  # The axes, explicit or manual, along which each device holds one term of the value.
    reduced: Axes  # Those along which that holds for its cotangent.
    memory: MemorySpace  # What an operation computes lies on the device, so a `join` does not keep it.

    def __new__(
        cls,
        explicit: NamedSharding | None = None,
        manual: ManualAxisType = _INVARIANT,
        memory: MemorySpace = MemorySpace.Device,
    ) -> "MeshType":
        self = object.__new__(cls)
        self.explicit, self.manual, (self.varying, self.unreduced, self.reduced) = explicit, manual, manual
        self.memory = memory
        if explicit is not None:
            self.unreduced |= explicit.spec.unreduced
            self.reduced |= explicit.spec.reduced
        with _lock:
            return _interned.setdefault((explicit, manual, memory is MemorySpace.Host), self)

    @staticmethod
    def of(stand_in: Any) -> "MeshType":
        """Returns what an object with a `shape`, such as a `ShapeDtypeStruct`, says about meshes."""
        sharding, manual = getattr(stand_in, "sharding", None), getattr(stand_in, "manual_axis_type", None)
        check_divides(sharding, stand_in.shape, "A ShapeDtypeStruct")
        return WHOLE.replace(
            len(stand_in.shape), sharding=sharding, manual_axis_type=manual, memory_space=space_of(sharding)
        )

    def replace(self, ndim: int, **parts: Any) -> "MeshType":
        """Returns this with another `sharding`, `manual_axis_type`, `vma` or `memory_space`, at that rank."""
        manual = parts.get("manual_axis_type", self.manual) or _INVARIANT
        if parts.get("vma", manual.varying) != manual.varying:
            manual = _manual(frozenset(parts["vma"]), manual.unreduced, manual.reduced)
        explicit = explicit_part(parts.get("sharding", self.explicit), ndim)
        if explicit is not None and "sharding" in parts and remove_size_one_mesh_axis_from_type.value:
            kept = restricted(explicit.spec, typed_axes(explicit.mesh, explicit.mesh.axis_names), ndim)
            explicit = explicit_part(explicit.update(spec=kept), ndim)
        return MeshType(explicit, manual, parts.get("memory_space", self.memory))

    def varying_also(self, axes: Iterable[Hashable]) -> "MeshType":
        return MeshType(self.explicit, _manual(self.varying.union(axes), *self.manual[1:]), self.memory)

    def cast(self, unreduced: Axes, reduced: Axes) -> "MeshType":
        """Returns this with the blocks along more manual axes read as terms, and with other manual axes reduced."""
        manual = _manual(self.varying - unreduced, self.manual.unreduced | unreduced, reduced)
        return MeshType(self.explicit, manual, self.memory)

    def without_sums(self, axes: Axes | None = None) -> "MeshType":
        """Returns this with some axes, by default all, neither unreduced nor reduced."""
        if not (self.unreduced or self.reduced):
            return self
        axes = self.unreduced | self.reduced if axes is None else axes
        manual = ManualAxisType(self.varying, self.manual.unreduced - axes, self.manual.reduced - axes)
        if self.explicit is None:
            return MeshType(None, manual, self.memory)
        spec = self.explicit.spec
        spec = spec.update(unreduced=spec.unreduced - axes, reduced=spec.reduced - axes)
        return MeshType(explicit_part(self.explicit.update(spec=spec), len(spec)), manual, self.memory)

    @property
    def splitting(self) -> Axes:
        """The explicit axes that split a dimension."""
        return NO_AXES if self.explicit is None else frozenset(axes_in(self.explicit.spec))

    def _splits(self, ndim: int) -> Splits:
        return list(axes_by_dim(self.explicit.spec, ndim))

    def _split_as(self, splits: Sequence[Any]) -> "MeshType":
        sharding = self.explicit.update(spec=self.explicit.spec.update(partitions=splits))
        return MeshType(explicit_part(sharding, len(splits)), self.manual, self.memory)

    def with_dim(self, dim: int, ndim: int) -> "MeshType":
        """Returns this for an array of rank `ndim` whose dimension `dim` is new, and is not split."""
        if self.explicit is None:
            return self
        return self._split_as(padded(with_entry(self.explicit.spec, dim, None), ndim))

    def moved(self, targets: Sequence[int | None], shape: Sequence[Any]) -> "MeshType":
        """Returns this for an array of `shape` in which each dimension has become the one at `targets`.

        A dimension whose target is None, negative or missing ends. One that its axes no longer divide is left whole.
        """
        if self.explicit is None:
            return self
        splits: Splits = [()] * len(shape)
        for names, to in zip(self._splits(len(self.explicit.spec)), targets):
            if to is not None and to >= 0 and not splits[to] and shape[to] % self.explicit.mesh._count(names) == 0:
                splits[to] = names
        return self._split_as(splits)

    def reshaped(self, old: Sequence[Any], new: Sequence[Any]) -> "MeshType":
        """Gives each mesh axis the dimension at which it cuts the flattened elements just as it did before."""
        if self.explicit is None:
            return self
        count = self.explicit.mesh._count
        splits: Splits = [()] * len(new)
        for dim, names in enumerate(self._splits(len(old))):
            for i, name in enumerate(names):
                pieces = math.prod(old[:dim]) * count(names[:i])
                fitting = [
                    to
                    for to, size in enumerate(new)
                    if math.prod(new[:to]) * count(splits[to]) == pieces
                    and size % count((*splits[to], name)) == 0
                    and (size == 1) == (old[dim] == 1)
                ]
                for to in fitting[-1:]:
                    splits[to] += (name,)
        return self._split_as(splits)

    def join(self, other: "MeshType", ndim: int) -> "MeshType":
        """Returns what can stand for both. Along an axis, unreduced wins over split or varying, and those over reduced.

        Where splits disagree, this one's wins.
        """
        manual = self.manual
        if other.manual != manual:
            manual = _manual(*map(frozenset.union, manual, other.manual))
        if self.explicit is None or other.explicit is None or self.explicit.mesh != other.explicit.mesh:
            return MeshType(self.explicit or other.explicit, manual)
        splits, mine, theirs = self._splits(ndim), self.explicit.spec, other.explicit.spec
        for dim, names in enumerate(other._splits(ndim)):
            if not splits[dim] and not any(name in taken for name in names for taken in splits):
                splits[dim] = names
        if unreduced := mine.unreduced | theirs.unreduced:
            splits = [tuple([name for name in names if name not in unreduced]) for names in splits]
        reduced = (mine.reduced | theirs.reduced).difference(unreduced, *splits)
        spec = PartitionSpec(*splits, unreduced=unreduced, reduced=reduced)
        return MeshType(self.explicit.update(spec=spec), manual)

    def cotangent(self) -> "MeshType":
        """Returns how the cotangent of such a value lies: unreduced and reduced axes change places."""
        if not (self.unreduced or self.reduced):
            return self
        explicit = self.explicit and self.explicit.update(spec=for_cotangent(self.explicit.spec))
        return MeshType(explicit, ManualAxisType(self.varying, self.manual.reduced, self.manual.unreduced), self.memory)

    def beyond(self, other: "MeshType") -> Axes:
        """Returns the axes over which this varies and `other` does not. A cotangent is summed over them."""
        return self.varying - other.varying

    def describe(self, shape: Sequence[Any]) -> str:
        """Returns the text that follows the dtype in a type: `[8@x,4]{V:y, U:z}`."""
        splits = self._splits(len(shape)) if self.explicit else [()] * len(shape)
        dims = ",".join([f"{size}@{_listed(names)}" if names else str(size) for size, names in zip(shape, splits)])
        sets = zip("VUR", (self.varying, self.unreduced, self.reduced))
        marks = ", ".join([f"{letter}:{_listed(sorted(axes, key=str))}" for letter, axes in sets if axes])
        return "<host>" * (self.memory is MemorySpace.Host) + (f"[{dims}]{{{marks}}}" if marks else f"[{dims}]")


WHOLE = MeshType()  # Every device has all of the value, and the same.


def _listed(names: Sequence[Any]) -> str:
    return f"({','.join(map(str, names))})" if len(names) > 1 else str(names[0])
