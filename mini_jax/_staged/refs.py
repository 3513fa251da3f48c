"""What users do with refs: making, viewing, reading, writing and freezing them."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import errors
from mini_jax._base.context import state
from mini_jax._base.hooks import hooks
from mini_jax._base.tracebacks import api_boundary
from mini_jax._core import dtypes, tree_nodes
from mini_jax._core.array import Array, to_array, typeof
from mini_jax._core.propagation import joined
from mini_jax._core.ref_methods import RefMethods
from mini_jax._core.refs import AbstractRef, Ref, is_ref
from mini_jax._core.types import Shape, ShapedArray
from mini_jax._ops import ref_paths
from mini_jax._ops.ref_access import Access, addupdate_p, get_p, route, set_p, traced_by, unshared
from mini_jax._ops.ref_indexing import RefIndexError, parse_ref_index
from mini_jax._staged.jit.dispatch import jit


class TransformedRef(RefMethods):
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

    def _read(self) -> Array:
        return read(self)

    def _write(self, value: Any, accumulate: bool = False) -> None:
        write(self, value, None, addupdate_p if accumulate else set_p)

    def _reshaped(self, shape: Shape) -> "TransformedRef":
        return self._then(ref_paths.Reshaped(shape))

    def _transposed(self, order: tuple[int, ...]) -> "TransformedRef":
        return self._then(ref_paths.Transposed(tuple([self.shape[axis] for axis in order]), order))

    def _reinterpreted(self, dtype: Any) -> "TransformedRef":
        return self._then(ref_paths.Bitcast(ref_paths.bitcast_shape(self.shape, self.dtype, dtype), dtype))

    def _then(self, step: Any) -> "TransformedRef":
        return self._moved((*self._path, step), self._starts)

    def _moved(self, path: ref_paths.Path, starts: Sequence[Any], *unchecked: tuple) -> "TransformedRef":
        other = TransformedRef(self.ref, path, starts)
        other._unchecked = (*self._unchecked, *unchecked)
        return other

    def _check_bounds(self) -> None:
        for shape, index in self._unchecked:
            hooks.debugger.check_index(shape, index, "")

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


def _read_index(item: Any) -> Any:
    return item[...] if isinstance(item, RefMethods) else item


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


hooks.view_of = view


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
    if isinstance(value, RefMethods):
        raise errors.located(ValueError(f"A ref cannot be stored in {part.ref._title()}; read it with [...] first."))
    if type(value) in (int, float) and aval.kind in ("fc" if type(value) is float else dtypes.NUMBER):
        value = ops.scalar(value, aval.dtype)
    value = to_array(value, "A value that is written to a ref")
    if value.weak_type and aval.kind in {"f": "fc", "c": "c"}.get(value.aval.kind, dtypes.NUMBER):
        value = ops.convert(value, aval.dtype)
    if value.dtype != aval.dtype or value.shape not in (aval.shape, ()):
        place = (f"the {aval} part of " if part._path else "") + part.ref._title()
        remedy = "Convert it with .astype()" if value.dtype != aval.dtype else "Reshape or broadcast it"
        raise errors.located(ValueError(f"A {value.aval} value cannot be stored in {place}. {remedy}."))
    return ops.broadcast_to(value, aval.shape)


def _mask_for(part: TransformedRef, mask: Any) -> Array:
    mask = to_array(mask, "A mask")
    if mask.aval.kind != "b":
        raise errors.located(ValueError(f"A mask for {part.ref._title()} must be boolean, not {mask.aval}."))
    return ops.broadcast_to(mask, part.shape)


def _one_by_one(part: TransformedRef, mask: Array) -> TransformedRef | None:
    each = ref_paths.with_mask(part.ref.aval.inner_aval, part._path, part._starts, mask)
    return each and TransformedRef(part.ref, *each)


def read_where(part: TransformedRef, mask: Array, other: Array) -> Array:
    return ops.select(mask, _access(get_p, _one_by_one(part, mask) or part), other)


def write_where(part: TransformedRef, mask: Array, value: Array, primitive: Any = set_p) -> list[Array]:
    if (each := _one_by_one(part, mask)) is None:
        old = _access(get_p, part)
        new = ref_paths.write_path(old, (), (), value, getattr(ops, primitive.scatter))
        value, primitive = ops.select(mask, new, old), set_p
    return _access(primitive, each or part, value)


class CompoundAccess(Access):
    """An access that stays one equation where it is recorded, and elsewhere is done by `meaning(view, *arrays)`."""

    def __init__(self, name: str, meaning: Callable, reads: bool = True) -> None:
        super().__init__(name)
        self.meaning, self.multiple_results = meaning, not reads

    def __call__(self, part: TransformedRef, *arrays: Array, **params: Any) -> Any:
        return self.bind(part.ref, *arrays, *part._starts, path=part._path, num_arrays=len(arrays), **params)

    def infer(self, ref: Any, *avals: ShapedArray, path: ref_paths.Path, num_arrays: int, **params: Any) -> Any:
        if self.multiple_results:
            return []
        return joined(get_p.infer(ref, *avals[num_arrays:], path=path), *avals[:num_arrays])

    def bind(self, ref: Any, *args: Any, path: ref_paths.Path, num_arrays: int, **params: Any) -> Any:
        recorder, inside = route(ref)
        if recorder is None or traced_by(inside, args):
            return self.meaning(TransformedRef(ref, path, args[num_arrays:]), *args[:num_arrays], **params)
        return recorder.stage(self, [ref, *map(to_array, args)], {"path": path, "num_arrays": num_arrays, **params})


masked_get_p, masked_set_p = CompoundAccess("masked_get", read_where), CompoundAccess("masked_set", write_where, False)


def in_bounds_or_masked(part: TransformedRef, mask: Any) -> list[Array]:
    """Returns a user's mask as a list of one array; or checks the view's bounds, if there is none."""
    if mask is None:
        part._check_bounds()
    return [] if mask is None else [_mask_for(part, mask)]


@api_boundary
def read(part: TransformedRef, mask: Any = None, other: Any = None) -> Array:
    """Returns a view's elements, with `other` (by default zero) where `mask` is false."""
    if mask is None and other is not None:
        raise ValueError("other stands in where a mask is false, so it needs a mask.")
    if not (masks := in_bounds_or_masked(part, mask)):
        return _access(get_p, part)
    other = ops.convert(to_array(0 if other is None else other, "other"), part.dtype)
    return masked_get_p(part, *masks, ops.broadcast_to(other, part.shape))


@api_boundary
def write(part: TransformedRef, value: Any, mask: Any = None, primitive: Any = set_p) -> None:
    """Stores or accumulates a value in a view's elements, except where `mask` is false."""
    value = stored_value(part, value)
    if not (masks := in_bounds_or_masked(part, mask)):
        _access(primitive, part, value)
    elif primitive is set_p:
        masked_set_p(part, *masks, value)
    else:
        write_where(part, masks[0], value, primitive)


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
def new_ref(
    init_val: Any,
    *,
    memory_space: Any = None,
    grad: bool | None = None,
    reread: bool | None = None,
    pin: bool = False,
    kind: str | None = None,
) -> Ref:
    """Returns a mutable array that starts as a copy of `init_val`.

    With `grad=False`, or `kind="no_grad_no_remat"`, derivatives do not flow into it. `memory_space`, `pin` and the
    promise `reread` are hints that change no result.
    """
    if kind not in (None, "no_grad_no_remat"):
        raise ValueError(f"new_ref: kind is None or 'no_grad_no_remat', not {kind!r}.")
    kind = "no_grad_no_remat" if grad is False else kind
    value = unshared(to_array(init_val, "new_ref: the initial value"))
    if grad is False and value.aval.kind in dtypes.INEXACT:
        value = ops.stop_gradient(value)
    return Ref(AbstractRef(value.aval, memory_space, kind), value)


def empty_ref(ty: Any, memory_space: Any = None, pin: bool = False) -> Ref:
    """Returns a ref with the shape and dtype of `ty`, whose contents are unspecified until they are written."""
    return new_ref(ops.zeros(typeof(ty)), memory_space=memory_space, pin=pin)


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
