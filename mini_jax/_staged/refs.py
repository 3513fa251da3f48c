"""What users do with refs: making, viewing, reading, writing and freezing them."""

import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes, errors, tree_nodes
from mini_jax._core.array import Array, to_array, typeof
from mini_jax._core.context import state
from mini_jax._core.refs import AbstractRef, Ref, is_ref
from mini_jax._core.tracebacks import api_boundary
from mini_jax._core.types import Shape, ShapedArray, canonicalize_axes, canonicalize_dim
from mini_jax._ops import ref_paths
from mini_jax._ops.ref_access import addupdate_p, get_p, route, set_p, unshared
from mini_jax._ops.ref_indexing import RefIndexError, parse_ref_index
from mini_jax._staged.checks.bounds import check_index
from mini_jax._staged.jit import jit


class _At:
    def __init__(self, ref: Any) -> None:
        self._ref = ref

    def __getitem__(self, index: Any) -> "TransformedRef":
        return view(self._ref, index)


class _Methods:
    """What refs and their views have in common."""

    __slots__ = ()
    shape: Shape
    dtype: Any

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def at(self) -> _At:
        """`ref.at[index]` is a view of those elements, which reads and writes the same memory."""
        return _At(self)

    @property
    def T(self) -> "TransformedRef":
        """A view with the axes in reverse order."""
        return self.transpose(range(self.ndim)[::-1])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d ref has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError("A ref is not an array; read it with ref[...].")

    def __getitem__(self, index: Any) -> Array:
        return read(view(self, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        write(view(self, index), value)

    def get(self, idx: Any = None) -> Array:
        """Returns `ref[idx]`, or the whole array."""
        return get(self, idx)

    def set(self, value: Any, idx: Any = None) -> None:
        """Does `ref[idx] = value`."""
        set(self, idx, value)

    def swap(self, value: Any, idx: Any = None) -> Array:
        """Does `ref[idx] = value`, and returns what was there."""
        return swap(self, idx, value)

    def addupdate(self, x: Any, idx: Any = None) -> None:
        """Adds `x` to `ref[idx]`."""
        addupdate(self, idx, x)

    def reshape(self, *shape: Any) -> "TransformedRef":
        """Returns a view of another shape, in which one size may be -1."""
        given = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        dims = [canonicalize_dim(dim, "reshape: each size") for dim in given]
        if dims.count(-1) == 1 and (others := -math.prod(dims)) > 0:
            dims[dims.index(-1)] = self.size // others
        if math.prod(dims) != self.size or min(dims, default=0) < 0:
            raise ValueError(f"A ref of shape {self.shape} cannot be viewed with the shape {tuple(given)}.")
        return view(self)._then(ref_paths.Reshaped(tuple(dims)))

    def transpose(self, permutation: Sequence[int]) -> "TransformedRef":
        """Returns a view with the axes in another order."""
        if len(order := canonicalize_axes(permutation, self.ndim, "transpose")) != self.ndim:
            raise ValueError(f"transpose: {order} is not an order for the axes of a ref of shape {self.shape}.")
        return view(self)._then(ref_paths.Transposed(tuple([self.shape[axis] for axis in order]), order))

    def bitcast(self, dtype: Any) -> "TransformedRef":
        """Returns a view of the same bits as another dtype. A change of width scales the second-to-last axis."""
        dtype = dtypes.permitted(dtypes.as_dtype(dtype))
        return view(self)._then(ref_paths.Bitcast(ref_paths.bitcast_shape(self.shape, self.dtype, dtype), dtype))


class TransformedRef(_Methods):
    """A view of a ref. It is a pytree, whose leaves are the ref and the positions in its indices."""

    __slots__ = ("_path", "_starts", "_unchecked", "_whole", "ref")

    def __init__(self, ref: Ref, path: ref_paths.Path, starts: Sequence[Any], whole: Shape | None = None) -> None:
        self.ref, self._path, self._starts = ref, path, starts
        self._whole = ref.shape if whole is None else whole  # The shape that the path starts from.
        self._unchecked: tuple = ()  # Indices that may be out of bounds, which matters only without a mask.

    @property
    def _type(self) -> ShapedArray:
        return ref_paths.type_at(self.ref.aval.inner_aval, self._path)

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return self._path[-1].shape if self._path else self.ref.shape

    @property
    def dtype(self) -> Any:  # type: ignore[override]
        return self._type.dtype

    def _then(self, step: Any) -> "TransformedRef":
        return self._moved((*self._path, step), self._starts)

    def _moved(self, path: ref_paths.Path, starts: Sequence[Any], *unchecked: tuple) -> "TransformedRef":
        other = TransformedRef(self.ref, path, starts)
        other._unchecked = (*self._unchecked, *unchecked)
        return other

    def _check_bounds(self) -> None:
        for shape, index in self._unchecked:
            check_index(shape, index, "")

    def __repr__(self) -> str:
        return f"TransformedRef({self._type} of {self.ref.aval})"


def _flatten_view(x: TransformedRef) -> tuple[tuple, tuple]:
    return (x.ref, *x._starts), (x._path, x._whole)


def _unflatten_view(static: tuple, leaves: Sequence[Any]) -> TransformedRef:
    if is_ref(ref := leaves[0]) and ref.shape != static[1]:
        raise NotImplementedError(
            "A view of a ref cannot be mapped or scanned over. Pass the ref, and index it inside."
        )
    return TransformedRef(ref, static[0], leaves[1:], static[1])


tree_nodes.register_pytree_node(TransformedRef, _flatten_view, _unflatten_view)


def _of_array(name: str) -> property:
    def getter(ref: Ref) -> Any:
        return getattr(ref.aval if ref._value is None else ref._value, name)

    return property(getter, doc=f"`{name}` of the array that the ref holds.")


def _attach_methods() -> None:
    for name, method in vars(_Methods).items():
        if callable(method) or isinstance(method, property):
            setattr(Ref, name, method)
    for name in ("sharding", "committed", "unsafe_buffer_pointer"):
        setattr(Ref, name, _of_array(name))


_attach_methods()


def _read_index(item: Any) -> Any:
    return item[...] if isinstance(item, Ref | TransformedRef) else item


@api_boundary
def view(ref: Any, index: Any = ...) -> TransformedRef:
    """Returns `ref.at[index]`, for a ref or a view."""
    if is_ref(ref):
        ref = TransformedRef(ref, (), ())
    elif type(ref) is not TransformedRef:
        raise ValueError(f"A ref is needed here, not the {type(ref).__name__} {ref!r:.60}. Make one with new_ref.")
    if index is ...:
        return ref
    items = tuple(map(_read_index, index)) if isinstance(index, tuple) else _read_index(index)
    parsed = parse_ref_index(ref.shape, items, ref.ref._title)
    unchecked = [] if parsed.layout.known else [(ref.shape, parsed)]
    return ref._moved(*ref_paths.with_index(ref._path, ref._starts, ref.shape, parsed), *unchecked)


def view_at(ref: Any, idx: Any) -> TransformedRef:
    """`view`, for the functions to which None means the whole ref."""
    return view(ref, ... if idx is None else idx)


def _bind(primitive: Any, path: ref_paths.Path, *args: Any) -> Any:
    return primitive.bind(*args, path=path)


_bind_compiled = jit(_bind, static_argnums=(0, 1))


def _access(primitive: Any, part: TransformedRef, *value: Array) -> Any:
    if ref_paths.overhangs(part.ref.shape, part._path):
        message = f"A slice is longer than its axis of {part.ref._title()}, so it needs a mask."
        raise errors.located(RefIndexError(message))
    # One program overwrites a large buffer in place, and serves every position.
    compiled = part._path and state.trace is state.eager and not part.ref.aval.inner_aval.small
    return (_bind_compiled if compiled else _bind)(primitive, part._path, part.ref, *value, *part._starts)


def stored_value(part: TransformedRef, value: Any) -> Array:
    """Returns a value to be written, which must have the view's type unless it is a scalar or weakly typed."""
    aval = part._type
    if isinstance(value, Ref | TransformedRef):
        raise errors.located(ValueError(f"A ref cannot be stored in {part.ref._title()}; read it with [...] first."))
    if type(value) in (int, float) and aval.kind in ("fc" if type(value) is float else dtypes.NUMBER):
        value = ops.scalar(value, aval.dtype)
    value = to_array(value, "A value that is written to a ref")
    if value.weak_type and aval.kind in {"f": "fc", "c": "c"}.get(value.aval.kind, dtypes.NUMBER):
        value = ops.convert(value, aval.dtype)
    if value.dtype != aval.dtype or value.shape not in (aval.shape, ()):
        place = f"the {aval} part of " * bool(part._path) + part.ref._title()
        remedy = "Convert it with .astype()" if value.dtype != aval.dtype else "Reshape or broadcast it"
        raise errors.located(ValueError(f"A {value.aval} value cannot be stored in {place}. {remedy}."))
    return ops.broadcast_to(value, aval.shape)


def _masked(part: TransformedRef, mask: Any) -> tuple[TransformedRef | None, Array]:
    mask = to_array(mask, "A mask")
    if mask.aval.kind != "b":
        raise errors.located(ValueError(f"A mask for {part.ref._title()} must be boolean, not {mask.aval}."))
    mask = ops.broadcast_to(mask, part.shape)
    each = ref_paths.with_mask(part.ref.aval.inner_aval, part._path, part._starts, mask)
    return each and TransformedRef(part.ref, *each), mask


@api_boundary
def read(part: TransformedRef, mask: Any = None, other: Any = None) -> Array:
    """Returns a view's elements, with `other` (by default zero) where `mask` is false."""
    if mask is None:
        if other is not None:
            raise ValueError("other stands in where a mask is false, so it needs a mask.")
        part._check_bounds()
        return _access(get_p, part)
    each, mask = _masked(part, mask)
    other = ops.convert(to_array(0 if other is None else other, "other"), part.dtype)
    return ops.select(mask, _access(get_p, each or part), ops.broadcast_to(other, part.shape))


@api_boundary
def write(part: TransformedRef, value: Any, mask: Any = None, primitive: Any = set_p) -> None:
    """Stores or accumulates a value in a view's elements, except where `mask` is false."""
    value = stored_value(part, value)
    if mask is None:
        part._check_bounds()
    else:
        each, mask = _masked(part, mask)
        if each is None:
            old = _access(get_p, part)
            new = ref_paths.write_path(old, (), (), value, getattr(ops, primitive.scatter))
            value, primitive = ops.select(mask, new, old), set_p
        part = each or part
    _access(primitive, part, value)


def get(ref: Any, idx: Any = None) -> Array:
    """Returns `ref[idx]`, or the whole array. Later writes do not change it."""
    return read(view_at(ref, idx))


def set(ref: Any, idx: Any, value: Any) -> None:
    """Does `ref[idx] = value`. The value has the dtype and shape of those elements, or is a scalar."""
    write(view_at(ref, idx), value)


def swap(ref: Any, idx: Any, value: Any, _function_name: str = "ref_swap") -> Array:
    """Does `ref[idx] = value`, and returns what was there."""
    old = read(part := view_at(ref, idx))
    write(part, value)
    return old


def addupdate(ref: Any, idx: Any, x: Any) -> None:
    """Adds `x` to `ref[idx]`. Unlike `+=`, it adds each time that an element is named."""
    write(view_at(ref, idx), x, None, addupdate_p)


@api_boundary
def new_ref(init_val: Any, *, memory_space: Any = None, kind: str | None = None) -> Ref:
    """Returns a mutable array that starts as a copy of `init_val`.

    With `kind="no_grad_no_remat"`, derivatives do not flow into it. `memory_space` is a hint.
    """
    if kind not in (None, "no_grad_no_remat"):
        raise ValueError(f"new_ref: kind is None or 'no_grad_no_remat', not {kind!r}.")
    value = unshared(to_array(init_val, "new_ref: the initial value"))
    return Ref(AbstractRef(value.aval, memory_space, kind), value)


def empty_ref(ty: Any, memory_space: Any = None) -> Ref:
    """Returns a ref with the shape and dtype of `ty`, whose contents are unspecified until they are written."""
    return new_ref(ops.zeros(typeof(ty)), memory_space=memory_space)


@api_boundary
def freeze(ref: Ref) -> Array:
    """Returns a ref's array without a copy. The ref cannot be used afterwards."""
    if not is_ref(ref):
        raise TypeError(f"Only a whole ref can be frozen or freed, not {ref!r:.60}.")
    if route(ref)[0] is not None:
        raise errors.located(ValueError(f"Only the function that made {ref._title()} can freeze it; use ref[...]."))
    value, ref._value = ref._value, None
    return value


def free_ref(ref: Ref) -> tuple:
    """Gives up a ref's memory. The ref cannot be used afterwards."""
    freeze(ref)
    return ()
