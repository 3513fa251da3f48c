"""The part of a type that says how a value lies on a mesh, and all that follows from it.

Another fact of this kind, such as the axes along which a value is an unfinished sum, would be a field of `MeshType`.
"""

import math
import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from mini_jax._sharding.partition_spec import PartitionSpec, axes_by_dim, with_entry
from mini_jax._sharding.shardings import NamedSharding, explicit_part
from mini_jax._xla import forks

Axes = frozenset[Hashable]
NO_AXES: Axes = frozenset()
Splits = list[tuple[Any, ...]]  # For each dimension, the mesh axes that split it.

_interned: weakref.WeakValueDictionary[tuple, "MeshType"] = weakref.WeakValueDictionary()
_lock = threading.RLock()
forks.hold(_lock)


class _ManualAxes(NamedTuple):
    varying: Axes
    unreduced: Axes = NO_AXES
    reduced: Axes = NO_AXES


class ManualAxisType(_ManualAxes):
    """The manual mesh axes over which a value varies."""

    __slots__ = ()

    def __new__(cls, varying: Any = NO_AXES, unreduced: Any = NO_AXES, reduced: Any = NO_AXES) -> Any:
        PartitionSpec(unreduced=unreduced, reduced=reduced)  # Raises for what is not supported.
        return super().__new__(cls, frozenset(varying))

    def invarying(self, mesh: Any) -> Axes:
        """Returns a mesh's manual axes along which every device has the same value."""
        return frozenset(mesh.manual_axes).difference(*self)


class MeshType:
    """How a value lies on a mesh. It is interned, so `is` compares two."""

    __slots__ = ("__weakref__", "explicit", "varying")
    explicit: Any  # The sharding over explicit axes, or None if the value is not split over any.
    varying: Axes  # The manual axes over which it varies.

    def __new__(cls, explicit: NamedSharding | None = None, varying: Axes = NO_AXES) -> "MeshType":
        self = object.__new__(cls)
        self.explicit, self.varying = explicit, varying
        with _lock:
            return _interned.setdefault((explicit, varying), self)

    @staticmethod
    def of(stand_in: Any) -> "MeshType":
        """Returns what an object with a `shape`, such as a `ShapeDtypeStruct`, says about meshes."""
        sharding, manual = getattr(stand_in, "sharding", None), getattr(stand_in, "manual_axis_type", None)
        return WHOLE.replace(len(stand_in.shape), sharding=sharding, vma=manual.varying if manual else NO_AXES)

    def replace(self, ndim: int, **parts: Any) -> "MeshType":
        """Returns this with another `sharding` or `vma`, for an array of that rank."""
        return MeshType(explicit_part(parts.get("sharding", self.explicit), ndim), parts.get("vma", self.varying))

    def varying_also(self, axes: Iterable[Hashable]) -> "MeshType":
        return MeshType(self.explicit, self.varying.union(axes))

    def _splits(self, ndim: int) -> Splits:
        return list(axes_by_dim(self.explicit.spec, ndim))

    def _split_as(self, splits: Splits) -> "MeshType":
        return self.replace(len(splits), sharding=NamedSharding(self.explicit.mesh, PartitionSpec(*splits)))

    def with_dim(self, dim: int, ndim: int) -> "MeshType":
        """Returns this for an array of rank `ndim` whose dimension `dim` is new, and is not split."""
        if self.explicit is None:
            return self
        return self.replace(ndim, sharding=self.explicit.update(spec=with_entry(self.explicit.spec, dim, None)))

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
        """Returns what can stand for both: it varies as either does. Where splits disagree, this one's wins."""
        if self.explicit is None or other.explicit is None or self.explicit.mesh != other.explicit.mesh:
            return MeshType(self.explicit or other.explicit, self.varying | other.varying)
        splits = self._splits(ndim)
        for dim, names in enumerate(other._splits(ndim)):
            if not splits[dim] and not any(name in taken for name in names for taken in splits):
                splits[dim] = names
        return self._split_as(splits).varying_also(other.varying)

    def cotangent(self) -> "MeshType":
        """Returns how the cotangent of such a value lies."""
        return self

    def beyond(self, other: "MeshType") -> Axes:
        """Returns the axes over which this varies and `other` does not. A cotangent is summed over them."""
        return self.varying - other.varying

    def describe(self, shape: Sequence[Any]) -> str:
        """Returns the text that follows the dtype in a type: `[8@x,4]{V:y}`."""
        splits = self._splits(len(shape)) if self.explicit else [()] * len(shape)
        dims = ",".join([f"{size}@{_listed(names)}" if names else str(size) for size, names in zip(shape, splits)])
        return f"[{dims}]{{V:{_listed(sorted(self.varying, key=str))}}}" if self.varying else f"[{dims}]"


WHOLE = MeshType()  # Every device has all of the value, and the same.


def _listed(names: Sequence[Any]) -> str:
    return f"({','.join(map(str, names))})" if len(names) > 1 else str(names[0])
