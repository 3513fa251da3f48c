"""How a call describes its grid, its blocks and its scratch memory."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._core import dtypes
from mini_jax._core.refs import AbstractRef
from mini_jax._core.types import ShapedArray, canonicalize_shape


@dataclasses.dataclass(frozen=True)
class Blocked:
    """A block dimension for which the index map counts in blocks. A plain integer means the same."""

    block_size: int


@dataclasses.dataclass(frozen=True)
class Element:
    """A block dimension for which the index map counts in elements, as if the array had `padding` around it."""

    block_size: int
    padding: tuple[int, int] = (0, 0)


@dataclasses.dataclass(frozen=True)
class Squeezed:
    """A block dimension of size 1 that the kernel does not see. None means the same."""


squeezed = Squeezed()
BlockDim = Element | Squeezed | Blocked


@dataclasses.dataclass(frozen=True)
class Buffered:
    """A `BlockSpec`'s `pipeline_mode`: how many blocks native code should keep in flight."""

    buffer_count: int
    use_lookahead: bool = False
    revisit: Any = None


@dataclasses.dataclass
class BlockSpec:
    """Which block of an array each grid step gets: one of `block_shape`, at `index_map(*grid_indices)`.

    Without a shape the block is the whole array, and without a map it is the first. The other fields are hints.
    """

    block_shape: Sequence[BlockDim | int | None] | None = None
    index_map: Callable | None = None
    pipeline_mode: Any = None
    memory_space: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if callable(self.block_shape) or not (self.index_map is None or callable(self.index_map)):
            raise TypeError("BlockSpec takes the block's shape first, and then the index map, which is a function.")

    replace = dataclasses.replace


class _NoBlockSpec:
    def __repr__(self) -> str:
        return "NoBlockSpec"


no_block_spec: Any = _NoBlockSpec()


@dataclasses.dataclass
class GridSpec:
    """The grid, the blocks and the scratch memory of a `pallas_call`, as one object."""

    grid: Any = ()
    in_specs: Any = no_block_spec
    out_specs: Any = no_block_spec
    scratch_shapes: Any = ()


@dataclasses.dataclass(frozen=True)
class MemoryRef:
    """The type of a scratch ref. Make one by calling a memory space, as in `VMEM(shape, dtype)`."""

    inner_aval: ShapedArray
    memory_space: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner_aval.shape

    @property
    def dtype(self) -> Any:
        return self.inner_aval.dtype

    def get_array_aval(self) -> ShapedArray:
        return self.inner_aval

    def get_ref_aval(self) -> AbstractRef:
        return AbstractRef(self.inner_aval, self.memory_space)


class Space(enum.Enum):
    """Memory spaces are hints: XLA decides where each block lives."""

    def __call__(self, shape: Sequence[int], dtype: Any) -> MemoryRef:
        return MemoryRef(ShapedArray(canonicalize_shape(shape), dtypes.permitted(dtypes.as_dtype(dtype))), self)

    def __str__(self) -> str:
        return self.value


class MemorySpace(Space):
    """The memory spaces that every backend has."""

    ANY = "any"
    DEFAULT = "default"
    ERROR = "error"
    INDEX = "index"
    KEY = "key"
    HOST = "host"


class CompilerParams:
    """The base of each backend's options for native code generation."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if args or kwargs:
            raise TypeError("Use the CompilerParams of pallas.tpu or pallas.triton; this is only their base class.")


def hardware_only(what: str) -> NotImplementedError:
    return NotImplementedError(f"{what} needs a kernel compiled natively by Mosaic or in assembly, and none is here.")


def ref_type(spec: Any, what: str) -> AbstractRef:
    """Returns the type of the ref for a `MemoryRef`, or for anything else with a shape and a dtype."""
    if hasattr(spec, "get_ref_aval"):
        return spec.get_ref_aval()
    if not hasattr(spec, "shape") or not hasattr(spec, "dtype"):
        raise ValueError(f"{what} must have a shape and a dtype, as a ShapeDtypeStruct does, but is {spec!r:.60}.")
    return AbstractRef(ShapedArray(spec.shape, dtypes.allowed(spec.dtype, "pallas_call")))


def refusal(module: str, name: str, hardware_names: str) -> Callable:
    """A module's `__getattr__` for the functions that only hardware can run. They exist, and say so when called."""
    if name not in hardware_names.split():
        raise AttributeError(f"{module} has no attribute {name!r}")

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise hardware_only(name)

    return refuse
