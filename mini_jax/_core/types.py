"""The types of arrays. They are interned, so comparing and hashing one costs nothing."""

import math
import operator
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mini_jax._base import errors
from mini_jax._core import dtypes
from mini_jax._sharding.layouts import AUTO, Format, check_layout, parted
from mini_jax._sharding.mesh import current_mesh, get_abstract_mesh
from mini_jax._sharding.mesh_types import WHOLE, Axes, ManualAxisType, MeshType
from mini_jax._sharding.partition_spec import NO_AXES, PartitionSpec
from mini_jax._sharding.shardings import (
    MemorySpace,
    NamedSharding,
    as_sharding,
    check_divides,
    check_fits,
    unless_meshless,
)
from mini_jax._xla import forks

Shape = tuple[Any, ...]  # Each dimension is an int, or a symbolic expression that supports arithmetic.

# Up to this many elements, NumPy is as quick as a compiled kernel.
SMALL = 16384

_interned: weakref.WeakValueDictionary[tuple, "ShapedArray"] = weakref.WeakValueDictionary()
_lock = threading.RLock()
forks.hold(_lock)


class SymbolicDim:
    """A size that is known only when the program runs. `_ops/sizes/dimensions.py` supplies its arithmetic."""

    __slots__ = ()
    scope: Any

    def as_array(self, dtype: Any, weak_type: bool) -> Any:
        raise NotImplementedError

    def extreme(self, other: Any, largest: bool) -> Any:
        raise NotImplementedError

    @property
    def depends_on_data(self) -> bool:
        raise NotImplementedError


def is_static(*dims: Any) -> bool:
    """Whether no size is symbolic."""
    for dim in dims:
        if type(dim) is not int and isinstance(dim, SymbolicDim):
            return False
    return True


def reaches(size: Any, threshold: int) -> bool:
    """`size >= threshold`, for choosing an algorithm or an index dtype. A symbolic size counts as a small one."""
    return not isinstance(size, SymbolicDim) and size >= threshold


def is_padded(size: Any) -> bool:
    """Whether a size is symbolic under `jit`, where results must be those for its true value, unlike an export's."""
    return isinstance(size, SymbolicDim) and (size.scope._is_padded or size.depends_on_data)


def depends_on_data(size: Any) -> bool:
    return isinstance(size, SymbolicDim) and size.depends_on_data


def fits(window: Any, size: Any) -> bool:
    """`0 <= window <= size`. One element fits in any size that depends on the data, as it must be indexed somehow."""
    return (window == 1 and depends_on_data(size)) or 0 <= window <= size


def is_below(size: Any, least: Any) -> bool:
    """`size < least`, but False if that depends on the data. It is for checks that only an empty array fails."""
    return max_dim(size - least, -1) == -1 if depends_on_data(size - least) else size < least


def max_dim(d1: Any, d2: Any) -> Any:
    """`max` for sizes, which may be symbolic."""
    if isinstance(d1, SymbolicDim):
        return d1.extreme(d2, True)
    return d2.extreme(d1, True) if isinstance(d2, SymbolicDim) else max(d1, d2)


def min_dim(d1: Any, d2: Any) -> Any:
    """`min` for sizes, which may be symbolic."""
    if isinstance(d1, SymbolicDim):
        return d1.extreme(d2, False)
    return d2.extreme(d1, False) if isinstance(d2, SymbolicDim) else min(d1, d2)


class AbstractValue:
    """What is known about a value while it is traced."""

    __slots__ = ()


class AnyRef:
    """The base of a ref and of its views."""

    __slots__ = ()


class ShapedArray(AbstractValue):
    """An array's shape and dtype, whether it is weakly typed, and how it lies on a mesh."""

    __slots__ = ("__weakref__", "dtype", "kind", "mesh_type", "ndim", "shape", "size", "small", "weak_type")
    shape: Shape
    dtype: Any
    weak_type: bool
    mesh_type: MeshType
    ndim: int
    size: Any
    kind: str  # `dtypes.kind(dtype)`
    small: bool  # Whether it may be computed on the host.

    def __new__(
        cls,
        shape: Iterable[Any],
        dtype: Any,
        weak_type: bool = False,
        mesh_type: MeshType = WHOLE,
        *,
        sharding: Any = None,
        vma: Axes = NO_AXES,
        manual_axis_type: ManualAxisType | None = None,
        memory_space: MemorySpace | None = None,
    ) -> "ShapedArray":
        shape = tuple(shape)
        if sharding is not None or vma or manual_axis_type is not None:
            check_divides(sharding, shape, "A type")
            manual = manual_axis_type or ManualAxisType(vma)
            mesh_type = mesh_type.replace(len(shape), sharding=sharding, manual_axis_type=manual)
        if memory_space is not None:
            mesh_type = mesh_type.replace(len(shape), memory_space=memory_space)
        if (known := _interned.get((shape, dtype, weak_type, mesh_type))) is not None:
            return known
        self = object.__new__(cls)
        self.shape, self.dtype = canonicalize_shape(shape), dtypes.as_dtype(dtype)
        self.kind = dtypes.kind(self.dtype)
        if mesh_type.unreduced and self.kind not in dtypes.NUMBER:
            raise TypeError(
                f"An array of dtype {self.dtype} cannot be unreduced over {set(mesh_type.unreduced)}: only numbers "
                "can be the terms of a sum."
            )
        self.weak_type = bool(weak_type) and self.kind in dtypes.NUMBER
        self.mesh_type, self.ndim, self.size = mesh_type, len(shape), math.prod(self.shape)
        self.small = type(self.size) is int and self.size <= SMALL and mesh_type.explicit is None
        with _lock:
            return _interned.setdefault((self.shape, self.dtype, self.weak_type, mesh_type), self)

    def update(
        self,
        shape: Any = None,
        dtype: Any = None,
        weak_type: bool | None = None,
        mesh_type: MeshType | None = None,
        **parts: Any,
    ) -> "ShapedArray":
        """Returns this type with the given parts replaced. A sharding follows trailing dimensions that it divides."""
        shape = self.shape if shape is None else tuple(shape)
        if mesh_type is None:
            mesh_type = self.mesh_type
            if mesh_type is not WHOLE and shape is not self.shape:
                mesh_type = mesh_type.moved(range(len(shape) - self.ndim, len(shape)), shape)
        return ShapedArray(
            shape,
            self.dtype if dtype is None else dtype,
            self.weak_type if weak_type is None else weak_type,
            mesh_type.replace(len(shape), **parts) if parts else mesh_type,
        )

    def with_dim(self, dim: int, size: Any) -> "ShapedArray":
        """Returns this type with one more dimension, which is not split."""
        return self.update(inserted(self.shape, dim, size), mesh_type=self.mesh_type.with_dim(dim, self.ndim + 1))

    def without_dim(self, dim: int) -> "ShapedArray":
        shape = without(self.shape, [dim])
        return self.update(shape, mesh_type=self.mesh_type.moved(inserted(range(len(shape)), dim, None), shape))

    @property
    def explicit(self) -> Any:
        """The sharding over explicit mesh axes, or None if it is not split over any."""
        return self.mesh_type.explicit

    @property
    def vma(self) -> Axes:
        """The manual mesh axes over which the value varies."""
        return self.mesh_type.varying

    @property
    def sharding(self) -> NamedSharding:
        """How it is split over the explicit axes of an abstract mesh."""
        return self.explicit or NamedSharding(get_abstract_mesh(), PartitionSpec(*[None] * self.ndim))

    @property
    def manual_axis_type(self) -> ManualAxisType:
        return self.mesh_type.manual

    mat = manual_axis_type

    @property
    def memory_space(self) -> MemorySpace:
        """Whether the value lies in its devices' memory or in their host's."""
        return self.mesh_type.memory

    def strip_weak_type(self) -> "ShapedArray":
        return self.update(weak_type=False) if self.weak_type else self

    def to_tangent_aval(self) -> "ShapedArray":
        if self.kind in "fc":
            return self
        return self.update(dtype=dtypes.tangent_dtype(self.dtype), mesh_type=self.mesh_type.without_sums())

    def to_ct_aval(self) -> "ShapedArray":
        """Returns the type of a cotangent: a tangent's, with the unreduced and the reduced axes exchanged."""
        tangent = self.to_tangent_aval()
        return tangent if tangent.mesh_type is WHOLE else tangent.update(mesh_type=tangent.mesh_type.cotangent())

    @property
    def storage(self) -> "ShapedArray":
        """The type of the buffer that holds such an array."""
        if self.kind == "x":
            shape = self.shape + self.dtype.storage_shape
            return self.update(shape, self.dtype.storage_dtype, mesh_type=self.mesh_type.moved(range(self.ndim), shape))
        return self.update(dtype=dtypes.bool_) if self.kind == "0" else self

    def matches(self, other: "ShapedArray") -> bool:
        """Whether the two agree in shape and dtype."""
        return self is other or (type(other) is ShapedArray and self.shape == other.shape and self.dtype == other.dtype)

    def str_short(self, short_dtypes: bool = False) -> str:
        name = "float0" if self.kind == "0" else self.dtype.name
        if short_dtypes and self.kind != "0":
            name = name.replace("float", "f").replace("uint", "u").replace("int", "i").replace("complex", "c")
        return name + self.mesh_type.describe(self.shape)

    def __str__(self) -> str:
        return self.str_short()

    def __repr__(self) -> str:
        return f"ShapedArray({self}{', weak_type=True' if self.weak_type else ''})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d array has no length.")
        if isinstance(self.shape[0], SymbolicDim):
            raise errors.located(TypeError(f"len() needs a fixed size, which {self} lacks. Write x.shape[0] instead."))
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple:
        return ShapedArray, (self.shape, self.dtype, self.weak_type)


class ShapeDtypeStruct:
    """A stand-in for an array, for `eval_shape`, `lower` and callbacks: a shape and a dtype, with no data."""

    __slots__ = ("__weakref__", "_layout", "_sharding", "dtype", "is_ref", "manual_axis_type", "shape", "weak_type")

    def __init__(
        self,
        shape: Iterable[Any],
        dtype: Any,
        *,
        sharding: Any = None,
        weak_type: bool = False,
        manual_axis_type: Any = None,
        is_ref: bool = False,
    ) -> None:
        if dtype is None:
            raise ValueError("ShapeDtypeStruct needs a dtype, not None.")
        self.shape, self.dtype = tuple(shape), dtypes.as_dtype(dtype)
        self.sharding = sharding
        self.weak_type, self.manual_axis_type, self.is_ref = weak_type, manual_axis_type, is_ref

    @property
    def sharding(self) -> Any:
        """A `PartitionSpec` that was given without a current mesh is on the one that is current now."""
        if not isinstance(self._sharding, PartitionSpec):
            return self._sharding
        if current_mesh().empty:
            raise TypeError(f"This ShapeDtypeStruct has {self._sharding}, which needs a mesh. Call set_mesh(mesh).")
        return as_sharding(self._sharding, "ShapeDtypeStruct")

    @sharding.setter
    def sharding(self, given: Any) -> None:
        target, self._layout = parted(given)
        if self._layout is AUTO:
            raise TypeError("A ShapeDtypeStruct cannot have Layout.AUTO. Put that in jit's in_shardings.")
        can_wait = (target := unless_meshless(target)) is None or (
            type(target) is PartitionSpec and current_mesh().empty
        )
        self._sharding = target if can_wait else as_sharding(target, "ShapeDtypeStruct")
        check_fits(self._sharding, self.shape, "A ShapeDtypeStruct", evenly=False)
        if type(target) is PartitionSpec and len(target) > len(self.shape):
            raise ValueError(
                f"A ShapeDtypeStruct of shape {self.shape} has fewer dimensions than {target} has entries."
            )
        check_layout(self._layout, self.shape, "A ShapeDtypeStruct")

    @property
    def format(self) -> Format:
        """The sharding, with the layout if one was given."""
        return Format(self._layout, self.sharding)

    @classmethod
    def like(cls, x: Any) -> "ShapeDtypeStruct":
        """Returns the stand-in for anything that has a shape and a dtype."""
        aval = getattr(x, "aval", x)
        if not isinstance(aval, ShapedArray):
            return x.update() if isinstance(x, cls) else cls(x.shape, x.dtype, weak_type=getattr(x, "weak_type", False))
        sharding = x.sharding if getattr(x, "committed", False) else aval.explicit
        manual = aval.mat if any(aval.mat) else None
        return cls(x.shape, x.dtype, sharding=sharding, weak_type=aval.weak_type, manual_axis_type=manual)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _fields(self) -> dict[str, Any]:
        names = "shape", "dtype", "sharding", "weak_type", "manual_axis_type", "is_ref"
        sharding = self._sharding if self._layout is None else Format(self._layout, self._sharding)
        return {name: sharding if name == "sharding" else getattr(self, name) for name in names}

    def update(self, **kwargs: Any) -> "ShapeDtypeStruct":
        return ShapeDtypeStruct(**self._fields() | kwargs)

    def __setstate__(self, state: Any) -> None:
        """Reads our pickles, and those of JAX, whose fields have changed over time."""
        fields = {name.lstrip("_"): value for name, value in (state[1] if type(state) is tuple else state).items()}
        known = {name: value for name, value in fields.items() if name in ShapeDtypeStruct.__slots__}
        known["sharding"] = Format(fields.get("layout"), fields.get("sharding"))
        ShapeDtypeStruct.__init__(self, **known)

    __len__ = ShapedArray.__len__  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeDtypeStruct) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(tuple(self._fields().values()))

    def __repr__(self) -> str:
        extras = "".join(f", {name}={value}" for name, value in list(self._fields().items())[2:] if value)
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={self.dtype.name}{extras})"


def canonicalize_dim(dim: Any, what: str = "A dimension") -> Any:
    """Returns a size or offset that must be known while tracing, as a Python int."""
    if type(dim) is int or isinstance(dim, SymbolicDim):
        return dim
    try:
        return operator.index(dim)
    except TypeError:
        if hasattr(dim, "_origin") and dim.aval.kind in dtypes.INTEGER:
            raise TypeError(
                f"{what} must be known while tracing, but is a traced {dim.aval}.\n  {dim._origin()}"
            ) from None
        raise TypeError(f"{what} must be an integer, not {dim!r}.") from None


def canonicalize_shape(shape: Any, caller: str = "") -> Shape:
    """Returns a user's shape, which may be one integer, as a tuple of non-negative ints."""
    prefix = f"{caller}: " if caller else ""
    if not isinstance(shape, tuple | list) and (not isinstance(shape, Iterable) or getattr(shape, "ndim", 1) == 0):
        shape = (shape,)
    dims = tuple([d if type(d) is int else canonicalize_dim(d, f"{prefix}Each size in a shape") for d in shape])
    if any([d < 0 for d in dims if type(d) is int]):
        raise TypeError(f"{prefix}A shape cannot have a negative size, as {dims} does.")
    return dims


def canonicalize_axis(axis: Any, ndim: int, caller: str = "") -> int:
    """Returns an axis counted from the front."""
    prefix = f"{caller}: " if caller else ""
    if type(axis) is not int:
        axis = canonicalize_dim(axis, f"{prefix}An axis")
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(f"{prefix}axis {axis} does not exist in an array with {ndim} dimensions.")
    return axis % ndim


def canonicalize_axes(axes: Any, ndim: int, caller: str = "") -> tuple[int, ...]:
    """Returns one axis, several or `None` (for all) as a tuple of distinct axes, in the order given."""
    if axes is None:
        return tuple(range(ndim))
    if not isinstance(axes, Iterable) or getattr(axes, "ndim", 1) == 0:
        return (canonicalize_axis(axes, ndim, caller),)
    result = tuple([canonicalize_axis(axis, ndim, caller) for axis in axes])
    if len(set(result)) < len(result):
        raise ValueError(f"{caller}{': ' if caller else ''}an axis is named twice in {tuple(axes)}.")
    return result


def broadcast_shapes(shapes: Sequence[Shape], caller: str = "broadcast_shapes") -> Shape:
    """Returns the shape to which NumPy's rules broadcast all of `shapes`, or raises ValueError."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim != 1 and dim != result[axis]:
                raise ValueError(
                    f"{caller}: the shapes {' and '.join(map(str, shapes))} cannot be broadcast together. "
                    "Counted from the last axis, sizes must be equal or 1; x[:, None] adds an axis of size 1."
                )
    return tuple(result)


def without(items: Sequence[Any], axes: Iterable[int]) -> tuple:
    """Returns a shape, or any sequence, less the given positions."""
    axes = tuple(axes)
    return tuple([item for axis, item in enumerate(items) if axis not in axes])


def inserted(items: Sequence[Any], axis: int, item: Any) -> tuple:
    return (*items[:axis], item, *items[axis:])


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple:
    return (*items[:axis], item, *items[axis + 1 :])
