"""Meshes, which give names to the axes of a grid of devices, and the mesh that is current."""

import contextlib
import enum
import functools
import math
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax._base.config import ambient_mesh, overriding
from mini_jax._base.hooks import hooks
from mini_jax._xla import Device

_abstract: dict[tuple, "AbstractMesh"] = {}  # Abstract meshes are interned.


class AxisType(enum.Enum):
    """Who decides how arrays are split along a mesh axis: the compiler, their types, or `shard_map`."""

    Auto = 1
    Explicit = 2
    Manual = 3

    def __repr__(self) -> str:
        return self.name


class AbstractDevice(NamedTuple):
    """The kind of device that an abstract mesh is made of."""

    device_kind: str
    num_cores: int | None
    platform: str


def as_names(names: Any) -> tuple[Hashable, ...]:
    """Returns one axis name, several, or None as a tuple."""
    return () if names is None else tuple(names) if isinstance(names, tuple | list | set | frozenset) else (names,)


class _Axes:
    """What concrete and abstract meshes share."""

    axis_sizes: tuple[int, ...]
    axis_names: tuple[Any, ...]
    axis_types: tuple[AxisType, ...]

    def __setattr__(self, name: str, value: Any) -> None:
        raise RuntimeError("A mesh cannot be changed; make a new one.")

    @functools.cached_property
    def shape(self) -> dict[Any, int]:
        """The size of each axis, by name."""
        return dict(self.shape_tuple)

    @property
    def shape_tuple(self) -> tuple[tuple[Any, int], ...]:
        return tuple(zip(self.axis_names, self.axis_sizes))

    @property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(self.axis_sizes) if self.axis_sizes else 0

    @property
    def empty(self) -> bool:
        return not self.axis_names

    def _of_type(self, axis_type: AxisType) -> tuple[Any, ...]:
        return tuple([name for name, own in zip(self.axis_names, self.axis_types) if own is axis_type])

    auto_axes = functools.cached_property(lambda self: self._of_type(AxisType.Auto))
    explicit_axes = functools.cached_property(lambda self: self._of_type(AxisType.Explicit))
    manual_axes = functools.cached_property(lambda self: self._of_type(AxisType.Manual))
    are_all_axes_auto = property(lambda self: set(self.axis_types) == {AxisType.Auto})
    are_all_axes_explicit = property(lambda self: set(self.axis_types) == {AxisType.Explicit})
    are_all_axes_manual = property(lambda self: set(self.axis_types) == {AxisType.Manual})

    def _count(self, names: Iterable[Any]) -> int:
        return math.prod([self.shape[name] for name in names])

    def _in_order(self, names: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(filter(set(names).__contains__, self.axis_names))

    def update(self, **changes: Any) -> Any:
        raise NotImplementedError

    def update_axis_types(self, name_to_type: Mapping[Any, AxisType]) -> Any:
        """Returns this mesh with other types for some axes."""
        return self.update(axis_types=tuple(map(name_to_type.get, self.axis_names, self.axis_types)))

    def __str__(self) -> str:
        axes = [f"{name!r}: {size}" for name, size in self.shape_tuple] or ["()"]
        return f"{type(self).__name__}({', '.join(axes)}, axis_types={self.axis_types})"

    __repr__ = __str__


class AbstractMesh(_Axes):
    """The names, sizes and types of a mesh's axes, without devices. It is enough for tracing and lowering."""

    abstract_device: AbstractDevice | None

    def __new__(
        cls, axis_sizes: Sequence[int], axis_names: Any, axis_types: Any = None, *, abstract_device: Any = None
    ) -> "AbstractMesh":
        sizes, names = tuple(map(int, axis_sizes)), as_names(axis_names)
        types = (AxisType.Auto,) * len(names) if axis_types is None else as_names(axis_types)
        if (known := _abstract.get(key := (sizes, names, types, abstract_device))) is not None:
            return known
        if not all(isinstance(axis_type, AxisType) for axis_type in types):
            raise TypeError(f"A mesh's axis_types must be AxisType members, not {axis_types!r}.")
        if not len(sizes) == len(names) == len(types):
            raise ValueError(f"A mesh of shape {sizes} needs a name and a type for each axis, not {names}, {types}.")
        if None in names or len(set(names)) < len(names) or min(sizes, default=1) < 1:
            raise ValueError(f"A mesh needs distinct axis names and positive sizes, not {names} and {sizes}.")
        self = object.__new__(cls)
        vars(self).update(axis_sizes=sizes, axis_names=names, axis_types=types, abstract_device=abstract_device)
        return _abstract.setdefault(key, self) if names else vars(cls).get("_empty", self)

    @property
    def abstract_mesh(self) -> "AbstractMesh":
        return self

    def _on(self, mesh: "Mesh") -> "Mesh":
        """Returns these axes on the devices of another mesh."""
        return Mesh(mesh.devices.reshape(self.axis_sizes), self.axis_names, self.axis_types)

    def update(self, **changes: Any) -> "AbstractMesh":
        fields = ("axis_sizes", "axis_names", "axis_types", "abstract_device")
        return AbstractMesh(**{name: getattr(self, name) for name in fields} | changes)

    def __reduce__(self) -> tuple:
        make = functools.partial(AbstractMesh, abstract_device=self.abstract_device)
        return make, (self.axis_sizes, self.axis_names, self.axis_types)


NO_MESH = AbstractMesh._empty = AbstractMesh((), ())  # type: ignore[attr-defined]
_concrete: dict[tuple, "Mesh"] = {}
_entered = threading.local()


class Mesh(_Axes, contextlib.ContextDecorator):
    """An array of devices, with a name for each axis. Its axes are `Auto` unless `axis_types` says otherwise.

    Within `with mesh:`, a bare `PartitionSpec` refers to it; `set_mesh` does that and more.
    """

    devices: np.ndarray
    abstract_mesh: AbstractMesh
    _flat: tuple[Any, ...]

    def __new__(cls, devices: Any, axis_names: Any, axis_types: Any = None) -> "Mesh":
        grid = np.array(devices, object)
        flat = tuple(grid.flat) if grid.ndim or as_names(axis_names) else ()
        if not all(isinstance(device, Device) for device in flat) or len(set(flat)) < len(flat):
            raise ValueError(f"Mesh takes an array of distinct devices from devices(), not {devices!r:.200}.")
        if len({device.client for device in flat}) > 1:
            raise ValueError("A mesh's devices must belong to one platform.")
        kinds = [AbstractDevice(d.device_kind, getattr(d, "num_cores", None), d.platform) for d in flat[:1]]
        abstract = AbstractMesh(grid.shape, axis_names, axis_types, abstract_device=kinds[0] if kinds else None)
        grid.setflags(write=False)
        self = object.__new__(cls)
        vars(self).update(devices=grid, abstract_mesh=abstract, _flat=flat, axis_sizes=grid.shape)
        vars(self).update(axis_names=abstract.axis_names, axis_types=abstract.axis_types)
        return _concrete.setdefault((flat, abstract), self)

    @functools.cached_property
    def device_ids(self) -> np.ndarray:
        return np.array([device.id for device in self._flat]).reshape(self.axis_sizes)

    @functools.cached_property
    def local_devices(self) -> list[Any]:
        """The mesh's devices that belong to this process."""
        return [device for device in self._flat if device.process_index == device.client.process_index()]

    @property
    def is_multi_process(self) -> bool:
        return len(self.local_devices) < self.size

    @functools.cached_property
    def local_mesh(self) -> "Mesh":
        """The block of the mesh that belongs to this process."""
        where = np.nonzero(np.isin(self.device_ids, [device.id for device in self.local_devices]))
        block = self.devices[np.ix_(*map(np.unique, where))]
        if block.size != len(self.local_devices):
            raise ValueError(f"This process's devices do not form a block of {self}.")
        return self.update(devices=block)

    @property
    def local_shape(self) -> dict[Any, int]:
        return self.local_mesh.shape

    def update(self, **changes: Any) -> "Mesh":
        return Mesh(**{"devices": self.devices, "axis_names": self.axis_names, "axis_types": self.axis_types} | changes)

    def __repr__(self) -> str:
        return f"Mesh(axis_sizes={self.axis_sizes}, axis_names={self.axis_names}, axis_types={self.axis_types})"

    def _repr_html_(self) -> str | None:
        return hooks.debugger.html_view("mesh", self)

    def __enter__(self) -> "Mesh":
        vars(_entered).setdefault("stack", []).append(ambient_mesh.swap_local(ambient()._replace(entered=self)))
        return self

    def __exit__(self, *exception: object) -> None:
        ambient_mesh.set_local(_entered.stack.pop())

    def __reduce__(self) -> tuple:
        return Mesh, (self.devices, self.axis_names, self.axis_types)

    def __deepcopy__(self, memo: Any) -> "Mesh":
        return self


AnyMesh = Mesh | AbstractMesh


class Ambient(NamedTuple):
    """The meshes that are current in this thread."""

    concrete: Mesh | None = None  # From `set_mesh`.
    abstract: AbstractMesh = NO_MESH  # Its axes, with the types that they have here.
    checked: bool = False  # Whether types record the manual axes over which values vary.
    entered: Mesh | None = None  # From `with mesh:`.


_NOTHING = Ambient()


def ambient() -> Ambient:
    return ambient_mesh.value or _NOTHING


class ambient_with(overriding):
    """A context manager that changes parts of the ambient mesh, as that is when it is entered."""

    def __init__(self, **changes: Any) -> None:
        self.changes = changes

    def __enter__(self) -> None:
        self.values = {ambient_mesh: ambient()._replace(**self.changes)}
        super().__enter__()


def current_mesh() -> AnyMesh:
    """Returns the mesh that a bare `PartitionSpec` refers to, with its devices if they are known."""
    concrete, abstract, _, entered = ambient()
    if abstract.empty:
        return entered or NO_MESH
    return concrete if concrete is not None and concrete.abstract_mesh is abstract else abstract


def with_current_devices(mesh: AbstractMesh) -> AnyMesh:
    """Returns these axes on the devices of the current mesh, if there is one of this size."""
    current = ambient().concrete or ambient().entered
    return mesh._on(current) if current is not None and current.size == mesh.size else mesh


class set_mesh:
    """Makes a mesh current in this thread: from now on, or if used in a `with` statement, until that ends.

    A bare `PartitionSpec` then refers to it, and new arrays and jitted functions use its devices.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise ValueError(f"set_mesh takes a Mesh, not {mesh!r}. For an abstract one, use use_abstract_mesh.")
        if ambient().abstract.manual_axes or (mesh is not None and mesh.manual_axes):
            raise ValueError("set_mesh cannot be used inside shard_map, nor on a mesh with manual axes.")
        self._previous = ambient_mesh.swap_local(Ambient(mesh, mesh.abstract_mesh) if mesh and mesh.size else None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        ambient_mesh.set_local(self._previous)


def use_abstract_mesh(mesh: AbstractMesh) -> contextlib.AbstractContextManager:
    """A context manager that makes an abstract mesh current, also inside a jitted function."""
    if not isinstance(mesh, AbstractMesh):
        raise ValueError(f"use_abstract_mesh takes an AbstractMesh, such as mesh.abstract_mesh, not {mesh!r}.")
    concrete, current, *_ = ambient()
    if mesh.size and current.size and mesh.size != current.size:
        raise ValueError(
            f"use_abstract_mesh can only rearrange the {current.size} devices of {current}, not give {mesh}."
        )
    is_moved = concrete is not None and concrete.size == mesh.size and not mesh.manual_axes
    return ambient_with(abstract=mesh, concrete=mesh._on(concrete) if concrete and is_moved else concrete)


def get_abstract_mesh() -> AbstractMesh:
    """Returns the current mesh's axes, with the types that they have here. It is empty if there is none."""
    return ambient().abstract


def get_mesh() -> Mesh:
    """Returns the mesh from `set_mesh`, or an empty one."""
    return ambient().concrete or Mesh(np.empty((), object), ())
