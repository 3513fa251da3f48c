"""`Array`, the class that concrete and traced arrays share, and the concrete one."""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from mini_jax._base import config, errors, memory
from mini_jax._base.context import QUIET, state
from mini_jax._core import dtypes, transfers
from mini_jax._core.types import AbstractValue, AnyRef, ShapedArray, ShapeDtypeStruct
from mini_jax._sharding.devices import Placement, are_equivalent, default_placement
from mini_jax._sharding.layouts import Format
from mini_jax._sharding.mesh_types import MeshType
from mini_jax._sharding.shardings import Index, MemorySpace, in_full
from mini_jax._xla import buffers, described, forks


class Array:
    """An immutable n-dimensional array, on a device or being traced. Make one with `mini_jax.numpy`.

    Its operators and NumPy-style methods are attached by `mini_jax.numpy._methods`.
    """

    __slots__ = ("__weakref__", "aval")
    __module__ = "mini_jax"
    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 100
    aval: ShapedArray

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Array is not called directly; make arrays with jnp.array or jnp.asarray.")

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each dimension."""
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        """The type of the elements."""
        return self.aval.dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self.aval.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.aval.size

    @property
    def weak_type(self) -> bool:
        """Whether the array stands for a Python scalar, whose dtype yields to another operand's."""
        return self.aval.weak_type

    def __len__(self) -> int:
        return len(self.aval)

    def _concrete(self, purpose: str) -> np.ndarray:
        """Returns the value for the conversion named by `purpose`, or raises if it is not known yet."""
        raise NotImplementedError

    def _scalar(self, purpose: str, kinds: str = dtypes.ANY) -> Any:
        if self.aval.ndim or self.aval.kind not in kinds:
            raise TypeError(f"{purpose} takes a 0-d {dtypes.describe_kinds(kinds)} array, not {self.aval}.")
        return self._concrete(purpose).item()

    def __bool__(self) -> bool:
        if self.aval.size != 1:
            raise ValueError(f"An array of type {self.aval} is neither true nor false. Use .any(), .all() or .size.")
        return bool(self._concrete("bool()"))

    def __int__(self) -> int:
        return int(self._scalar("int()", dtypes.BOOL + dtypes.REAL))

    def __float__(self) -> float:
        return float(self._scalar("float()", dtypes.BOOL + dtypes.REAL))

    def __complex__(self) -> complex:
        return complex(self._scalar("complex()"))

    def __index__(self) -> int:
        return operator.index(self._scalar("An index", dtypes.INTEGER))

    def item(self, *args: int) -> Any:
        """Returns the only element, or the one at the given index, as a Python scalar."""
        return self._concrete(".item()").item(*args)

    def tolist(self) -> Any:
        """Returns the elements as nested Python lists."""
        return self._concrete(".tolist()").tolist()

    def tobytes(self, order: Any = "C") -> bytes:
        """Returns the elements' raw bytes."""
        return self._concrete(".tobytes()").tobytes(order)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> "Array": ...
        def __iter__(self) -> Any: ...
        def __neg__(self) -> "Array": ...
        def __add__(self, other: Any) -> "Array": ...

        __pos__ = __abs__ = __invert__ = __neg__
        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __matmul__ = __add__
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __rmatmul__ = __add__
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
        __eq__ = __ne__ = __add__  # type: ignore[assignment]


class _DeletedBuffer:
    @staticmethod
    def is_deleted() -> bool:
        return True


class ArrayImpl(Array):
    """An array with a value: in a device buffer, on the host, or both.

    A host value is small, C-contiguous and read-only, and views neither a buffer nor a user's array.
    It counts only while the buffer, if there is one, has not been donated or deleted.
    """

    __slots__ = ("_buf", "_host", "_keeper", "_placement")
    _buf: Any
    _host: np.ndarray | None
    _keeper: Any  # None, or a function that returns its keeper while there is one; see `sharing.py`.
    _placement: Placement

    @property
    def _buffer(self) -> Any:
        """The device buffer, uploaded on first need."""
        buffer = self._buf
        if buffer is None:
            buffer = self._buf = _put(self.aval, self._host, self._placement, is_fixed=True)
        elif buffer.is_deleted():
            raise self._deleted_error()
        return buffer

    @property
    def _dispatched(self) -> Any:
        """`_buffer` for the C++ dispatcher. What is no buffer sends the call to Python, which says why."""
        buffer = self._buf
        if buffer is None:
            is_parents = forks.inherited and self._placement.device.client in forks.inherited
            return NotImplemented if is_parents else self._buffer
        return NotImplemented if buffer.is_deleted() else buffer

    @property
    def _dispatched_to_donate(self) -> Any:
        """`_dispatched` for a function that donates. A shared buffer comes in a tuple, to make another signature."""
        buffer = self._buf
        if buffer is None or self._keeper is not None:
            return (self._dispatched,) if self._is_shared() else self._dispatched
        return NotImplemented if buffer.is_deleted() else buffer

    def _is_shared(self) -> bool:
        keeper = self._keeper and self._keeper()
        return keeper is not None and keeper._buf is self._buf and (self._buf is not None or keeper is self)

    def _is_keeper(self) -> bool:
        return self._keeper is not None and self._keeper() is self

    def _stored(self) -> np.ndarray:
        """Returns the data as a read-only NumPy array of the storage type."""
        if self._buf is None:
            return self._host  # type: ignore[return-value]
        buffer, value = self._buffer, self._host
        if value is None:
            whole = (slice(None),) * self.ndim
            value = _region(self, whole) if self._placement.mesh else buffers.read(buffer, self.aval.storage.dtype)
            if self.aval.small:  # A lasting view would stop the buffer from being donated.
                value = self._host = value.copy()
                value.setflags(write=False)
        return value

    def _deleted_error(self, context: str = "") -> RuntimeError:
        self._host = None
        message = (
            f"This {self.aval} array has been deleted, by .delete() or by being donated to a jitted function. "
            "Use that function's result instead, or take the argument out of donate_argnums."
        )
        return errors.located(RuntimeError(f"{context} {message}".strip()))

    def _guard_reading(self) -> None:
        if self._host is None and self._placement.device.platform != "cpu":  # Reading the CPU's memory copies nothing.
            transfers.check("device_to_host", self.aval)

    def _concrete(self, purpose: str) -> np.ndarray:
        if self.aval.kind == "x":
            raise TypeError(f"{purpose} does not take an array of dtype {self.dtype}; random.key_data gives its bits.")
        if config.transfer_guard_device_to_host.value:
            self._guard_reading()
        return np.zeros(self.shape, dtypes.float0) if self.aval.kind == "0" else self._stored()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        # A view, so that assigning to the result's shape cannot reach our own value.
        return np.array(self._concrete("NumPy").view(), dtype=dtype, copy=copy)

    @property
    def sharding(self) -> Any:
        """How the array is laid out over devices."""
        placement = self._placement
        return (
            in_full(placement.sharding, self.ndim) if placement.mesh and not placement.committed else placement.sharding
        )

    @property
    def format(self) -> Format:
        """The sharding, with the order of each block's elements in memory."""
        return self._placement.format_for(self.aval)

    @property
    def device(self) -> Any:
        """The device that holds the array, or its sharding if there are several."""
        return self._placement.device if len(self._placement.devices) == 1 else self.sharding

    @property
    def committed(self) -> bool:
        """Whether the array was put on its device explicitly, so that operations on it run there."""
        return self._placement.committed

    def devices(self) -> set[Any]:
        """Returns the devices that hold the array."""
        return self.sharding.device_set

    def block_until_ready(self) -> "ArrayImpl":
        """Waits until the array has been computed, and returns it."""
        if self._buf is not None:
            forks.wait_for(self._buffer)
        return self

    def is_ready(self) -> bool:
        """Whether the array has been computed."""
        return self._buf is None or self._buffer.is_ready()

    def copy_to_host_async(self) -> None:
        """Starts the transfer that a later conversion to NumPy needs."""
        self._guard_reading()
        self._start_reading()

    def _start_reading(self) -> None:
        if self._buf is not None and not self._placement.on_host:
            for part in buffers.parts(self._buffer):
                part._copy_single_device_array_to_host_async()

    def delete(self) -> None:
        """Frees the array's memory, once no other array or function needs it. Using it afterwards is an error."""
        if not self._is_keeper():  # jaxlib's own `delete` aborts the process if DLPack has exported the buffer.
            self._buf, self._host, self._keeper = _DeletedBuffer, None, None

    def is_deleted(self) -> bool:
        """Whether the array has been deleted or donated."""
        return self._buf is not None and self._buf.is_deleted()

    def unsafe_buffer_pointer(self) -> int:
        """Returns the address of the data on its device."""
        return self.block_until_ready()._buffer.unsafe_buffer_pointer()

    def on_device_size_in_bytes(self) -> int:
        """Returns the device memory that the array takes."""
        return self._buffer.on_device_size_in_bytes()

    def __repr__(self) -> str:
        if self.is_deleted():
            return f"Array({self.aval}, deleted)"
        if self.aval.mesh_type.unreduced:
            return f"Array(shape={self.shape}, dtype={self.dtype}, sharding={self.sharding})"
        if not (self.sharding.is_fully_addressable or self.sharding.is_fully_replicated):
            return f"Array(shape={self.shape}, dtype={self.dtype})"
        if self.aval.kind == "x":
            return f"Array({self.shape}, dtype={self.dtype}) overlaying:\n{self._stored()}"
        value = self._concrete("repr")
        name = "float0" if self.aval.kind == "0" else self.dtype.name
        details = f"dtype={name}, weak_type=True)" if self.weak_type else f"dtype={name})"
        if not value.size:
            return f"Array([], shape={self.shape}, {details}"
        width = np.get_printoptions()["linewidth"]
        body = np.array2string(value, prefix="Array(", suffix=",", separator=", ", max_line_width=width)
        last_line = len(body) - body.rfind("\n") + 1
        fits = last_line + len(details) + 1 <= width
        return f"Array({body},{' ' if fits else ' ' * 6}{details}"

    def __str__(self) -> str:
        return repr(self) if self.aval.kind == "x" or self.aval.mesh_type.unreduced else str(self._concrete("str"))

    def __format__(self, spec: str) -> str:
        if not spec and (self.ndim or self.aval.kind == "x"):
            return str(self)
        value = self._concrete("format")
        return format(value if self.ndim else value[()] if value.dtype.isbuiltin == 1 else value.item(), spec)

    def __reduce__(self) -> tuple:
        self._guard_reading()
        return restore, (np.array(self._stored()), self.dtype, self.weak_type)

    def __copy__(self) -> "ArrayImpl":
        return moved(self, self._placement)

    def __deepcopy__(self, memo: Any) -> "ArrayImpl":
        return self.__copy__()


_new = object.__new__


def _put(aval: ShapedArray, value: Any, placement: Placement, is_fixed: bool = False) -> Any:
    """Returns a buffer with a value. If that `is_fixed`, as nobody can write to it, it need not be copied."""
    if aval.kind == "f" and dtypes.bits(aval.dtype) == 6:
        raise TypeError(f"XLA cannot hold arrays of dtype {aval.dtype}; convert to a wider float.")
    if placement.is_described:
        raise described.refusal(placement.device)
    if placement.mesh is not None:
        blocks = as_terms([value[(*index, ...)] for index in _indices(aval, placement)], placement)
        return (_adopted if is_fixed else from_blocks)(aval, blocks, placement)._buf
    return buffers.put(aval.storage, value, placement.xla_sharding, placement.device, placement.committed)


@functools.lru_cache(1024)
def _indices(aval: ShapedArray, placement: Placement) -> list[Index]:
    return list(placement.sharding.addressable_devices_indices_map(aval.shape).values())


@functools.lru_cache(1024)
def _block_layout(aval: ShapedArray, placement: Placement) -> tuple[ShapedArray, list[Placement], Any]:
    """Returns the type of one block, the placement of each, and jaxlib's sharding for the whole."""
    block = ShapedArray(placement.sharding.shard_shape(aval.shape), aval.dtype, aval.weak_type)
    return block, placement.parts, placement.xla_for(aval)


@functools.lru_cache(256)
def _local_terms(placement: Placement) -> list[int]:
    terms = dict(zip(placement.devices, placement.sharding._terms()))
    return [terms[device] for device in placement.local]


def as_terms(blocks: list[Any], placement: Placement) -> list[Any]:
    """Returns what this process's devices hold of these blocks: along unreduced axes, all but the first hold zeros."""
    return [np.zeros(x.shape, x.dtype) if term else x for x, term in zip(blocks, _local_terms(placement))]


def part_of(value: Any, slices: Iterable[slice]) -> np.ndarray:
    """Returns a view of a NumPy array's leading axes, which is an array even if there are none."""
    return value[(*slices, ...)]


@functools.lru_cache(1024)
def _overlaps(aval: ShapedArray, placement: Placement, wanted: tuple[range, ...]) -> list[tuple[int, int, Any, Any]]:
    """Returns the local blocks in a region: each one's position and term, and the slices of both that meet."""
    blocks: dict[tuple[int, tuple[range, ...]], int] = {}
    for position, (own, term) in enumerate(zip(_indices(aval, placement), _local_terms(placement))):
        blocks.setdefault((term, tuple([range(size)[part] for size, part in zip(aval.shape, own)])), position)
    found, missing = [], math.prod(map(len, wanted)) * placement.sharding.mesh._count(aval.mesh_type.unreduced)
    for (term, held), position in sorted(blocks.items(), key=lambda item: item[0][0]):
        common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(wanted, held)]
        if all(common):
            here, there = (
                [slice(c.start - r.start, c.stop - r.start) for c, r in zip(common, ranges)]
                for ranges in (wanted, held)
            )
            found.append((position, term, here, there))
            missing -= math.prod(map(len, common))
    if missing:
        raise RuntimeError(
            f"Part of this {aval} array belongs to other processes, so it cannot be read or moved here. "
            "Use .addressable_shards, or multihost_utils.process_allgather in every process."
        )
    return found


def _region(x: ArrayImpl, index: Index) -> np.ndarray:
    """Reads part of an array on a mesh to the host, from the blocks that overlap it. Terms are added up."""
    if x._placement.local and x.sharding.is_fully_replicated:
        return part_of(buffers.read(buffers.parts(x._buffer)[0], x.aval.storage.dtype), index)
    stored, wanted = x.aval.storage, tuple([range(size)[part] for size, part in zip(x.shape, index)])
    result, parts = (
        buffers.aligned_empty((*map(len, wanted), *stored.shape[x.ndim :]), stored.dtype),
        buffers.parts(x._buffer),
    )
    for position, term, here, there in _overlaps(x.aval, x._placement, wanted):
        target, part = part_of(result, here), part_of(buffers.read(parts[position], stored.dtype), there)
        target[...] = QUIET.copy().run(operator.add, target, part) if term else part
    result.setflags(write=False)
    return result


def local_blocks(x: ArrayImpl) -> list[np.ndarray]:
    """Returns the parts of an array's data that this process holds."""
    if x._buf is None:
        return [x._stored()]
    return [buffers.read(part, x.aval.storage.dtype) for part in buffers.parts(x._buffer)]


def typed_at(aval: ShapedArray, placement: Placement) -> ShapedArray:
    """Returns the type of such an array at a placement."""
    if aval.mesh_type.memory is not placement.memory:
        aval = aval.update(memory_space=placement.memory)
    if aval.explicit is None and not (placement.mesh and placement.mesh.explicit_axes):
        return aval
    return aval.update(sharding=placement.sharding)


def from_blocks(aval: ShapedArray, blocks: list[Any], placement: Placement, copy: bool = True) -> ArrayImpl:
    """Makes an array from a block for each local device: NumPy's or a buffer, or unless `copy`, a buffer there."""
    block_type, places, xla_sharding = _block_layout(aval, placement)
    if copy:  # One at a time, as jaxlib fails to copy two views of the same memory in one call.
        blocks = [_put(block_type, block, place) for block, place in zip(blocks, places)]
    # The C++ dispatcher would leave every call with an uncommitted array on several devices to Python.
    buffer = buffers.assemble(aval.storage, xla_sharding, blocks, placement.committed or len(placement.devices) > 1)
    return from_buffer(typed_at(aval, placement), buffer, placement)


def _adopted(aval: ShapedArray, blocks: list[np.ndarray], placement: Placement) -> ArrayImpl:
    """`from_blocks` for NumPy arrays that nobody will write to, which a CPU then need not copy."""
    if placement.platform != "cpu" or placement.memory is not MemorySpace.Device or len(placement.local) < 2:
        return from_blocks(aval, blocks, placement)
    buffer = buffers.adopt(aval.storage, _block_layout(aval, placement)[2], blocks, placement.local)
    return from_buffer(aval, buffer, placement)


def from_host(aval: ShapedArray, value: np.ndarray, placement: Placement) -> ArrayImpl:
    """Wraps a C-contiguous NumPy array of the storage type that nobody else can write to."""
    value.setflags(False)  # type: ignore[call-arg]  # By keyword it takes three times as long.
    array = _new(ArrayImpl)
    array.aval, array._host, array._buf, array._placement = aval, value, None, placement
    array._keeper = None
    return array


def from_buffer(aval: ShapedArray, buffer: Any, placement: Placement) -> ArrayImpl:
    array = _new(ArrayImpl)
    array.aval, array._host, array._buf, array._placement = aval, None, buffer, placement
    array._keeper = None
    return array


def from_numpy(value: Any, dtype: Any, weak_type: bool = False, placement: Placement | None = None) -> ArrayImpl:
    """Copies NumPy data or a Python scalar into an array of exactly `dtype`."""
    value, placement = np.asarray(value), placement or default_placement()
    aval = ShapedArray(value.shape, dtype, weak_type)
    if config.transfer_guard_host_to_device.value:
        transfers.check("host_to_device", aval)
    if not aval.small and (size := aval.size * aval.dtype.itemsize) > memory.capacity():  # A broadcast or a map.
        raise memory.exhausted(f"An array of type {aval}", size)
    if aval.kind == "0":
        value, dtype = np.zeros(value.shape, bool), bool
    if value.dtype != dtype:
        value = QUIET.copy().run(value.astype, dtype, "C")
    elif aval.small:
        value = value.copy()
    return _holding(aval, value, placement)


def warn_if_too_wide(value: np.ndarray) -> None:
    """Warns if a user's integers will not survive being narrowed to 32 bits."""
    if value.dtype.kind in "iu" and value.itemsize == 8 and value.size and not config.enable_x64.value:
        dtype = dtypes.int32 if value.dtype.kind == "i" else dtypes.uint32
        low, high = (-(2**31), 2**31) if value.dtype.kind == "i" else (0, 2**32)
        for extreme in (value.min(), value.max()) if value.ndim else (value,):
            if not low <= int(extreme) < high:
                errors.warn_once(
                    f"The {value.dtype} value {extreme} does not fit in {dtype}, and wraps around. Set jax_enable_x64 "
                    "to keep 64 bits, or convert the data with NumPy's .astype() if that is meant.",
                    "narrowing",
                )


def narrowed(value: np.ndarray, dtype: Any, weak_type: bool = False, placement: Placement | None = None) -> ArrayImpl:
    """`from_numpy` for a user's data of `dtype`, which is narrowed to 32 bits unless x64 is on."""
    warn_if_too_wide(value)
    array = from_numpy(value, dtypes.narrow(dtype), weak_type, placement)
    return _shared(array, id(value)) if value.size > 64 and state.trace.stages else array


_constants: weakref.WeakValueDictionary[int, ArrayImpl] = weakref.WeakValueDictionary()


def _shared(array: ArrayImpl, origin: int) -> ArrayImpl:
    """Returns an earlier copy of the same NumPy array if it is still equal, so that a program holds the data once."""
    old = _constants.get(origin)
    if old is not None and old.aval is array.aval and old._placement is array._placement:
        before, now = (x._stored().reshape(-1).view(np.uint8) for x in (old, array))
        if np.array_equal(before, now):
            return old
    _constants[origin] = array
    array._keeper = weakref.ref(array)  # Programs then hold this very array.
    return array


def _holding(aval: ShapedArray, value: np.ndarray, placement: Placement) -> ArrayImpl:
    if placement.is_described:
        raise described.refusal(placement.device)
    if placement.mesh is not None or placement.committed:
        aval = typed_at(aval, placement)
    if aval.small:
        return from_host(aval, value, placement)
    return from_buffer(aval, _put(aval, value, placement), placement)


def moved(x: ArrayImpl, placement: Placement) -> ArrayImpl:
    """Returns a copy of `x` at `placement`, but in the usual layout."""
    aval, source = typed_at(x.aval, placement), x._placement
    if source.layout is not None:  # Platforms differ in the layout that a copy of such a buffer has.
        if (placement := placement.with_layout(None)) is source.with_layout(None):
            return from_blocks(aval, local_blocks(x), placement)
        return _holding(aval, x._stored(), placement)
    if x._buf is not None and source.mesh is not None:
        if are_equivalent(source.in_memory(placement.sharding.memory_kind), placement, x.ndim):
            return from_blocks(aval, buffers.parts(x._buffer), placement)
        if placement.mesh is not None and not source.sharding.is_fully_replicated:
            blocks = as_terms([_region(x, index) for index in _indices(aval, placement)], placement)
            return _adopted(aval, blocks, placement)
    through_host = (
        source.on_host or source.mesh or placement.mesh or source.device.client is not placement.device.client
    )
    if x._buf is None or through_host:
        return _holding(aval, x._stored(), placement)
    return from_buffer(aval, _put(aval, x._buffer, placement), placement)


def restore(stored: np.ndarray, dtype: Any, weak_type: bool) -> ArrayImpl:
    """Rebuilds a pickled array. Pickles call it as `mini_jax.Array._restore`, so that and its parameters are fixed."""
    if not isinstance(dtype, dtypes.ExtendedDType):
        return narrowed(stored, dtype, weak_type)
    shape = stored.shape[: stored.ndim - len(dtype.storage_shape)]
    return _holding(ShapedArray(shape, dtype), np.array(stored, order="C"), default_placement())


restore.__module__, restore.__qualname__ = "mini_jax", "Array._restore"
Array._restore = staticmethod(restore)  # type: ignore[attr-defined]


def is_array_like(x: Any) -> bool:
    """Whether `to_array` is meant for `x`: an array or a scalar, but not a list."""
    return isinstance(x, _ARRAY_LIKE) or hasattr(type(x), "__jax_array__") or is_foreign(x) or type(x) in CONVERSIONS


_ARRAY_LIKE = (Array, float, int, np.ndarray, np.generic, complex)
# What libraries register for classes of their own: the function that gives an array, and the one that gives its type.
CONVERSIONS: dict[type, Callable] = {np.ndarray: np.asarray}
TYPES: dict[type, Callable] = {np.ndarray: lambda x: typeof(np.asarray(x))}


def is_foreign(x: Any) -> bool:
    """Whether `x` is a concrete array of the real JAX, which may share the process."""
    return type(x).__name__ == "ArrayImpl" and type(x).__module__.startswith("jaxlib")


def for_numpy(data: Any) -> Any:
    """Returns nested lists with each array as NumPy's. It cannot read a 0-d one of bfloat16 or the like from a list."""
    if isinstance(data, list | tuple):
        return data if set(map(type, data)) <= dtypes.PYTHON_KINDS.keys() else list(map(for_numpy, data))
    return np.asarray(data) if isinstance(data, Array) else data


def refuse_masked(x: Any, what: str) -> None:
    if hasattr(x, "filled") and isinstance(x, np.ma.MaskedArray):  # The first test spares the import of `np.ma`.
        raise ValueError(f"{what} is a masked array, whose mask would be lost. Pass x.filled(value) instead.")


def to_array(x: Any, what: str = "An operand", numpy_to: Placement | None = None) -> Array:
    """Returns an array or scalar as an `Array`. `what` names it in the error for anything else.

    NumPy data goes straight to the placement `numpy_to`, on none of whose devices it need fit whole.
    """
    if isinstance(x, Array):
        return x
    if of_kind := dtypes.PYTHON_KINDS.get(type(x)):
        dtype = dtypes.default(of_kind)
        try:
            value = QUIET.copy().run(np.array, x, dtype)
        except OverflowError:
            wider = "enable x64, or " if dtype == dtypes.int32 else ""
            raise OverflowError(f"{what} is {x}, which does not fit in {dtype}; {wider}give it a dtype.") from None
        if config.transfer_guard_host_to_device.value:
            transfers.check("host_to_device", ShapedArray((), dtype))
        return from_host(ShapedArray((), dtype, True), value, default_placement())
    if hasattr(type(x), "__jax_array__"):
        return to_array(x.__jax_array__(), what)
    if not is_array_like(x):
        advice = " Convert it with jnp.asarray." if isinstance(x, list | tuple | range) else ""
        advice = " Read a ref with ref[...]." if isinstance(x, AnyRef) else advice
        shown = "None" if x is None else f"the {type(x).__name__} {x!r:.60}"
        raise TypeError(f"{what} must be an array or a scalar, not {shown}.{advice}")
    refuse_masked(x, what)
    value = CONVERSIONS.get(type(x), np.asarray)(x)
    if type(value) is not np.ndarray:
        return to_array(value, what, numpy_to)
    try:
        dtypes.kind(dtype := dtypes.as_dtype(value.dtype))
    except TypeError:
        raise TypeError(f"{what} has dtype {value.dtype}, but arrays hold only booleans and numbers.") from None
    return narrowed(value, dtype, is_foreign(x) and x.weak_type, numpy_to)


def typeof(x: Any) -> ShapedArray:
    """Returns the shape, dtype and weak type of an array, a scalar or a `ShapeDtypeStruct`."""
    if isinstance(x, Array):
        return x.aval
    if isinstance(x, ShapedArray):
        return x
    if isinstance(aval := getattr(x, "aval", None), AbstractValue) and not isinstance(aval, ShapedArray):
        return aval  # type: ignore[return-value]  # A ref.
    if isinstance(x, ShapeDtypeStruct) or type(x) is np.ndarray:
        return ShapedArray(x.shape, *dtypes.type_of(x), MeshType.of(x))
    return TYPES[type(x)](x) if type(x) in TYPES else to_array(x, "The value").aval
