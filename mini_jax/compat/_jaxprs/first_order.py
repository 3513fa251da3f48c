"""The first-order primitives that JAX has too, with more parameters or stricter shapes."""

import functools
from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import ShapedArray, broadcast_shapes, without
from mini_jax._ops import pooling
from mini_jax._ops.families import Elementwise
from mini_jax.compat._jaxprs.programs import own, shown_open
from mini_jax.compat._jaxprs.table import BINDINGS, IS_RECENT, REWRITES, SPELLINGS, JaxOnly, Spelled, program_of
from mini_jax.lax._approximate_top import Search, approx_top_k_p
from mini_jax.lax._grouped_product import grouped_product_p

_TAKE_ACCURACY = [
    getattr(ops, name) for name in "cbrt cos exp exp2 expm1 log log1p logistic rsqrt sin sqrt tan tanh".split()
]
_SCATTERS = ops.scatter, ops.scatter_add, ops.scatter_sub, ops.scatter_mul, ops.scatter_min, ops.scatter_max
_PLACED = {"out_sharding": None}

# The parameters that JAX always writes, with the values for which ours leaves them out.
_ADDED: dict[Primitive, dict[str, Any]] = {
    **{primitive: {"accuracy": None} for primitive in _TAKE_ACCURACY},
    **{primitive: {"sharding": None} for primitive in (ops.broadcast_in_dim_p, ops.convert_element_type_p, ops.iota_p)},
    **dict.fromkeys([ops.conv_general_dilated_p, ops.dot_general_p, ops.reduce_sum], _PLACED),
    ops.mul: {"out_dtype": None},
    ops.reshape_p: {"dimensions": None, "sharding": None},
}
if IS_RECENT:
    _ADDED |= dict.fromkeys([ops.gather_p, ops.reduce_max, ops.reduce_min, *_SCATTERS], _PLACED)
    _ADDED |= {ops.erfc: {"accuracy": None}, ops.log2: {"accuracy": None}, ops.top_k_p: {"is_stable": True}}


@SPELLINGS(*_ADDED)
def _with_added(primitive: Primitive, *args: Any, **params: Any) -> Spelled:
    return Spelled(primitive, args, _ADDED.get(primitive, {}) | params)


def without_added(primitive: Primitive, params: dict[str, Any]) -> dict[str, Any]:
    """Returns the parameters less those that only JAX writes, where they ask for nothing."""
    added = _ADDED.get(primitive, {})
    return {name: value for name, value in params.items() if name not in added or value is not added[name]}


# Shapes.


@REWRITES(Elementwise, ops.threefry2x32_p)
def _in_one_rank(primitive: Primitive, *avals: ShapedArray, **params: Any) -> Callable | None:
    """JAX broadcasts scalars and axes of size 1, but adds no axes."""
    rank = max([aval.ndim for aval in avals])
    if all(aval.ndim in (0, rank) for aval in avals):
        return None
    return lambda *args: primitive.bind(
        *[ops.expand_dims(x, range(rank - x.ndim)) if x.ndim else x for x in args], **params
    )


@REWRITES(ops.select_n_p, ops.clamp)
def _in_one_shape(primitive: Primitive, *avals: ShapedArray) -> Callable | None:
    """Only a condition or a bound may be a scalar, and nothing else is broadcast."""
    shape, may_be_scalar = broadcast_shapes([aval.shape for aval in avals]), (0, 2) if primitive is ops.clamp else (0,)
    shapes = [() if i in may_be_scalar and not aval.ndim else shape for i, aval in enumerate(avals)]
    if shapes == [aval.shape for aval in avals]:
        return None
    return lambda *args: primitive.bind(*map(ops.broadcast_to, args, shapes))


def _ones_beyond(longer: tuple, shorter: tuple) -> tuple[int, ...] | None:
    """Returns the axes of size 1 without which one shape is the other, if there are such."""
    axes: list[int] = []
    for axis, size in enumerate(longer):
        if shorter[axis - len(axes) :][:1] != (size,):
            axes.append(axis)
    return tuple(axes) if axes and without(longer, axes) == shorter and all(longer[i] == 1 for i in axes) else None


@SPELLINGS(ops.reshape_p)
def _reshape(primitive: Primitive, x: Any, *, new_sizes: tuple) -> Spelled:
    """Indexing and `keepdims` are reshapes here, for which JAX has other primitives."""
    if x.aval.explicit is None and (axes := _ones_beyond(x.aval.shape, new_sizes)):
        return Spelled(ops.squeeze_p, [x], {"dimensions": axes})
    if x.aval.explicit is None and (axes := _ones_beyond(new_sizes, x.aval.shape)):
        kept = without(range(len(new_sizes)), axes)
        return _with_added(ops.broadcast_in_dim_p, x, shape=new_sizes, broadcast_dimensions=kept)
    return _with_added(primitive, x, new_sizes=new_sizes)


@BINDINGS(ops.reshape_p)
def _bind_reshape(_: Any, x: Array, *, new_sizes: tuple, dimensions: Any, sharding: Any = None) -> Array:
    return lax.reshape(x, new_sizes, dimensions, out_sharding=sharding)


@BINDINGS(ops.broadcast_in_dim_p)
def _bind_broadcast(_: Any, x: Array, *, shape: tuple, broadcast_dimensions: tuple, sharding: Any) -> Array:
    return lax.broadcast_in_dim(x, shape, broadcast_dimensions, out_sharding=sharding)


@SPELLINGS(ops.slice_p)
def _slice(primitive: Primitive, x: Any, *, strides: tuple, **bounds: Any) -> Spelled:
    return Spelled(primitive, [x], bounds | {"strides": None if all(stride == 1 for stride in strides) else strides})


@BINDINGS(ops.slice_p)
def _bind_slice(_: Any, x: Array, *, start_indices: tuple, limit_indices: tuple, strides: None) -> Array:
    return lax.slice(x, start_indices, limit_indices, strides)


# Elements.


@BINDINGS(*_TAKE_ACCURACY, ops.erfc, ops.log2)
def _bind_with_accuracy(primitive: Elementwise, x: Array, *, accuracy: Any) -> Array:
    return primitive(x) if accuracy is None else getattr(lax, primitive.name)(x, accuracy=accuracy)


BINDINGS[ops.mul] = lambda _, x, y, *, out_dtype: lax.mul(x, y, out_dtype=out_dtype)
SPELLINGS[ops.conj] = lambda primitive, x: Spelled(primitive, [x], {"input_dtype": x.aval.dtype})
BINDINGS[ops.conj] = lambda _, x, *, input_dtype: lax.conj(x)


@BINDINGS(ops.convert_element_type_p)
def _bind_convert(primitive: Primitive, x: Array, *, new_dtype: Any, weak_type: bool, sharding: Any) -> Array:
    return ops.place(ops.convert(x, dtypes.as_dtype(new_dtype), weak_type), sharding, primitive.name)


@BINDINGS(ops.iota_p)
def _bind_iota(primitive: Primitive, *, dtype: Any, shape: tuple, dimension: int, sharding: Any) -> Array:
    return ops.place(ops.iota(dtype, shape, dimension), sharding, primitive.name)


def _total_order(x: Array) -> Array:
    """Returns integers that are ordered as the floats are by their bits."""
    if x.aval.kind != "f":
        return x
    bits = ops.bits_of(x)
    return ops.select(ops.lt(bits, 0), ops.xor(bits, ops.scalar(dtypes.extreme(bits.dtype, True), bits.dtype)), bits)


eq_to_p = JaxOnly("eq_to", lambda x, y: ops.eq(_total_order(x), _total_order(y)))
le_to_p = JaxOnly("le_to", lambda x, y: ops.le(_total_order(x), _total_order(y)))
lt_to_p = JaxOnly("lt_to", lambda x, y: ops.lt(_total_order(x), _total_order(y)))
add_jaxvals_p = JaxOnly("add_any", ops.add_tangents)
create_token_p, after_all_p = JaxOnly("create_token", lax.create_token), JaxOnly("after_all", lax.after_all)
empty2_p = JaxOnly("empty2", lambda *, dtype, memory_space: lax.empty((), dtype))
stage_p = JaxOnly("stage", lambda x: x)


# Products and reductions.


@BINDINGS(ops.dot_general_p, ops.conv_general_dilated_p)
def _bind_product(primitive: Primitive, x: Array, y: Array, *, out_sharding: Any, **params: Any) -> Array:
    precision, dtype = params["precision"], params["preferred_element_type"]
    params["precision"] = precision and ops.canonical_precision(precision)
    params["preferred_element_type"] = None if dtype is None else dtypes.as_dtype(dtype)
    if out_sharding is not None:
        return getattr(lax, primitive.name)(x, y, **params, out_sharding=out_sharding)
    return primitive.bind(x, y, **params)


@BINDINGS(ops.reduce_sum, ops.reduce_max, ops.reduce_min)
def _bind_reduction(primitive: ops.Reduction, x: Array, *, axes: tuple, out_sharding: Any) -> Array:
    return (
        primitive(x, axes) if out_sharding is None else getattr(lax, primitive.name)(x, axes, out_sharding=out_sharding)
    )


ragged_dot_general_p = JaxOnly("ragged_dot_general", lax.ragged_dot_general)


@SPELLINGS(grouped_product_p)
def _ragged_dot(_: Any, x: Any, y: Any, sizes: Any, *, precision: Any, dtype: Any) -> Spelled:
    summed, groups = ((1,), (0,)) if y.aval.ndim == 3 else ((0,), ())
    numbers = lax.RaggedDotDimensionNumbers(((summed, summed), ((), ())), (0,), groups)
    params = {"ragged_dot_dimension_numbers": numbers, "precision": precision, "preferred_element_type": dtype}
    return Spelled(ragged_dot_general_p, [x, y, sizes], params | {"group_offset": None} | _PLACED)


BINDINGS[ops.top_k_p] = lambda _, x, *, k, axis, is_stable: ops.top_k(x, k, axis)  # It is always stable.


@SPELLINGS(approx_top_k_p)
def _approx_top_k(primitive: Primitive, x: Any, *, k: int, axis: int, search: Search) -> Spelled:
    params = search._asdict()
    return Spelled(primitive, [x], {"k": params.pop("top_k"), "reduction_dimension": axis, "is_max_k": True} | params)


@BINDINGS(approx_top_k_p)
def _bind_approx_top_k(_: Any, x: Array, *, is_max_k: bool, **params: Any) -> list[Array]:
    return list((lax.approx_max_k if is_max_k else lax.approx_min_k)(x, **params))


# Windows.


@BINDINGS(ops.gather_p)
def _bind_gather(primitive: Primitive, x: Array, indices: Array, *, out_sharding: Any = None, **params: Any) -> Array:
    return ops.place(lax.gather(x, indices, **params), out_sharding, primitive.name)


@functools.cache
def _update_program(primitive: ops.Scatter, dtype: Any) -> Jaxpr:
    return shown_open(program_of(primitive.combine, [ShapedArray((), dtype)] * 2))[0]


@SPELLINGS(*_SCATTERS)
def _scatter(primitive: ops.Scatter, x: Any, *args: Any, **params: Any) -> Spelled:
    update = None if primitive is ops.scatter else _update_program(primitive, x.aval.dtype)
    return _with_added(primitive, x, *args, update_jaxpr=update, update_consts=(), **params)


@BINDINGS(*_SCATTERS)
def _bind_scatter(
    primitive: ops.Scatter,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    update_jaxpr: Any,
    update_consts: Any,
    **params: Any,
) -> Array:
    """As in JAX, only a plain scatter's program says something that its name does not."""
    sharding = params.pop("out_sharding", None)
    if primitive is not ops.scatter or update_jaxpr is None or update_jaxpr.outvars == update_jaxpr.invars[1:]:
        return ops.place(
            getattr(lax, primitive.name.replace("-", "_"))(x, indices, updates, **params), sharding, "scatter"
        )
    program = own(ClosedJaxpr(update_jaxpr, update_consts))
    if program.invars[1] in without_dead_code(program)[1]:
        raise NotImplementedError("scatter_p's update_jaxpr may read the old element or the update, but not both.")
    result = lax.scatter_apply(x, indices, lambda old: program(old, old)[0], update_shape=updates.shape, **params)
    return ops.place(result, sharding, "scatter")


@REWRITES(pooling.select_and_scatter_p)
def _undilated(_: Any, *avals: ShapedArray, **params: Any) -> Callable | None:
    """JAX's primitive takes no dilations."""
    is_plain = set(params["base_dilation"] + params["window_dilation"]) <= {1}
    return None if is_plain else functools.partial(pooling.scatter_by_patches, **params)


@SPELLINGS(pooling.select_and_gather_p, pooling.select_and_scatter_p)
def _through_winners(primitive: Primitive, *args: Any, largest: bool, **window: Any) -> Spelled:
    if primitive is pooling.select_and_scatter_p:
        del window["base_dilation"], window["window_dilation"]
    return Spelled(primitive, args, window | {"select_prim": ops.ge if largest else ops.le})


@BINDINGS(pooling.select_and_gather_p, pooling.select_and_scatter_p)
def _bind_through_winners(primitive: Primitive, values: Array, x: Array, *, select_prim: Any, **window: Any) -> Array:
    if select_prim not in (ops.ge, ops.le):
        raise NotImplementedError(f"{primitive} selects with ge_p or le_p, not {select_prim}.")
    undilated = dict.fromkeys(["base_dilation", "window_dilation"], (1,) * x.ndim)
    return primitive.bind(values, x, largest=select_prim is ops.ge, **undilated | window)


def _select_and_scatter(*args: Array, **params: Any) -> Array:
    raise NotImplementedError("select_and_scatter_p with programs is not supported; select_and_scatter_add_p is.")


select_and_scatter_p = JaxOnly("select_and_scatter", _select_and_scatter)
