"""Calling Python from a compiled program."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._backend.emitter import Emitter, Value
from mini_jax._backend.executable import wait_for_ordered_effects
from mini_jax._backend.host_calls import call_python
from mini_jax._backend.sites import common_placement
from mini_jax._base import config, context
from mini_jax._base.context import state
from mini_jax._base.util import merge, omit, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, ArrayImpl, from_host, is_array_like, moved, to_array
from mini_jax._core.functions import Call, check_callable
from mini_jax._core.jaxpr import JaxprEqn
from mini_jax._core.primitive import NO_EFFECTS, Effect, Primitive
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import zero_for
from mini_jax._ops.families import Dims, batch_at, batch_size
from mini_jax._ops.slicing import unstack
from mini_jax._sharding.devices import local_devices, placement_on
from mini_jax._sharding.mesh_types import WHOLE
from mini_jax._sharding.shardings import as_sharding
from mini_jax._transforms.batching import Axis, batched_type
from mini_jax._xla import JaxRuntimeError

_VMAP_METHODS = (None, "sequential", "sequential_unrolled", "expand_dims", "broadcast_all", "legacy_vectorized")


class DebugEffect(Effect):
    """A print or debugging callback."""


class OrderedDebugEffect(DebugEffect):
    """A print or debugging callback that keeps its place among the other ordered ones."""

    ordered = True


class IOEffect(Effect):
    """A callback that must run exactly once."""

    repeatable = False


class OrderedIOEffect(IOEffect):
    """A callback that must run exactly once, in program order."""

    ordered = True


_DEBUG = {False: DebugEffect(), True: OrderedDebugEffect()}
_IO = {False: IOEffect(), True: OrderedIOEffect()}


def _widened(aval: ShapedArray) -> tuple[str, int] | None:
    """Returns the kind and size of the 64-bit NumPy type that is narrowed to this one, if there is one."""
    return (aval.kind, 2 * aval.dtype.itemsize) if dtypes.to_real(aval.dtype).itemsize == 4 else None


class _PythonFunction:
    """A user's callback as a function of stored NumPy values, whose results it checks as jaxlib does not."""

    def __init__(self, call: Call, out_tree: Any) -> None:
        self.call, self.out_tree, self.__name__ = call, out_tree, call.title
        self.is_operand = list(map(is_array_like, call.leaves))
        self.operands = [to_array(x, f"{call.title}: each argument") for x in pick(self.is_operand, call.leaves)]
        self.others, self.avals, call.leaves = (
            omit(self.is_operand, call.leaves),
            [x.aval.update(mesh_type=WHOLE) for x in self.operands],
            [],
        )

    def __call__(self, values: Sequence[np.ndarray], out_avals: Sequence[ShapedArray]) -> list[np.ndarray]:
        cpu = placement_on(local_devices(backend="cpu")[0], False)
        arrays = [
            from_host(
                aval.update(value.shape[: value.ndim - aval.storage.ndim + aval.ndim]), np.array(value, order="C"), cpu
            )
            for aval, value in zip(self.avals, values)
        ]
        # Work sent to the accelerator would queue behind the program that is waiting for this call.
        with context.using(state.eager), config.default_device(cpu.device):
            result = self.call.apply(merge(self.is_operand, self.others, arrays))
        if self.out_tree is None:
            return []
        results, found = tree.flatten(result)
        if len(results) != len(out_avals):
            try:  # A list may stand for an array.
                results = self.out_tree.flatten_up_to(result)
            except ValueError:
                detail = tree.difference(found, self.out_tree, "its result", "result_shape_dtypes")
                raise TypeError(f"{self.__name__}: {detail}.") from None
        return [self._checked(x, aval, i) for i, (x, aval) in enumerate(zip(results, out_avals))]

    def _checked(self, x: Any, aval: ShapedArray, index: int) -> np.ndarray:
        if type(x) is ArrayImpl and x.aval.matches(aval):
            return np.asarray(x._stored(), order="C")
        value = np.asarray(x)
        fits = aval.kind != "x" and (value.dtype == aval.dtype or (value.dtype.kind, value.itemsize) == _widened(aval))
        if value.shape != aval.shape or not (
            fits or (type(x) in dtypes.PYTHON_KINDS and value.dtype.kind == aval.kind)
        ):
            path, shape = tree.leaf_paths(self.out_tree, "result")[index], ",".join(map(str, value.shape))
            raise TypeError(
                f"{self.__name__}: the {path} is {value.dtype}[{shape}], but result_shape_dtypes promised {aval}."
            )
        return np.asarray(value, aval.storage.dtype, "C")


class _ElementByElement:
    """A callback under `vmap`. Python makes the loop, so the program holds one call whatever the batch's size."""

    def __init__(self, inner: Any, dims: Dims) -> None:
        self.inner, self.dims, self.__name__ = inner, dims, inner.__name__

    def __call__(self, values: Sequence[np.ndarray], out_avals: Sequence[ShapedArray]) -> list[np.ndarray]:
        rows = [aval.update(aval.shape[1:]) for aval in out_avals]
        results = [np.empty(aval.storage.shape, aval.storage.dtype) for aval in out_avals]
        for i in range(batch_size(values, self.dims)):
            element = [x if dim is None else np.asarray(x.take(i, dim)) for x, dim in zip(values, self.dims)]
            for result, row in zip(results, self.inner(element, rows)):
                result[i] = row
        return results


class _Callback(Primitive):
    multiple_results = True

    def effects(self, params: dict[str, Any]) -> frozenset[Effect]:
        return NO_EFFECTS if params["effect"] is None else frozenset([params["effect"]])

    def infer(self, *avals: ShapedArray, results: tuple[ShapedArray, ...], **params: Any) -> list[ShapedArray]:
        return list(results)

    def impl(
        self, *args: ArrayImpl, callback: Any, results: tuple[ShapedArray, ...], effect: Any, **params: Any
    ) -> list[Array]:
        if effect is not None and effect.ordered:
            wait_for_ordered_effects()
        placement = common_placement(args)
        try:
            values = callback([x._stored() for x in args], results)
        except Exception as error:
            if isinstance(effect, DebugEffect):
                raise
            raise JaxRuntimeError(f"{callback.__name__} raised {type(error).__name__}: {error}") from error
        return [
            moved(from_host(aval, np.array(value, order="C"), placement), placement)
            for aval, value in zip(results, values)
        ]

    def lower(self, emit: Emitter, out: Any, *operands: Value, callback: Any, effect: Any, **params: Any) -> Any:
        how = effect, params.get("partitioned", False), params.get("device")
        return call_python(emit, callback.__name__, lambda values: callback(values, out), operands, out, *how)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        if any(aval.kind in dtypes.INEXACT for aval in params["results"]):
            raise ValueError(
                f"{params['callback'].__name__} is Python code, which cannot be differentiated. "
                "Give it a derivative with custom_jvp, or pass its arguments through lax.stop_gradient."
            )
        outputs = self.bind(*primals, **params)
        return outputs, list(map(zero_for, outputs))

    def batch_over(
        self,
        axis: Axis,
        args: Sequence[Any],
        dims: Dims,
        *,
        callback: Any,
        results: tuple,
        effect: Any,
        vmap_method: Any,
        **how: Any,
    ) -> tuple[Any, Any]:
        if how.get(
            "partitioned"
        ):  # Devices may hold different elements of each argument, so Python cannot make the loop.
            columns = [[x] * axis.size if dim is None else unstack(x, dim) for x, dim in zip(args, dims)]
            for i in range(axis.size):
                element = [column[i] for column in columns]
                self.bind(*element, callback=callback, results=(), effect=effect, vmap_method=None, partitioned=True)
            return [], []
        if isinstance(effect, OrderedIOEffect):
            raise ValueError(f"{callback.__name__} is ordered, but the elements of a vmap have no order. Use lax.map.")
        if vmap_method in (None, "sequential", "sequential_unrolled"):
            callback = _ElementByElement(callback, dims)
        else:
            size = axis.size if vmap_method == "broadcast_all" else 1
            args = [
                x if dim is None and vmap_method == "legacy_vectorized" else batch_at(x, dim, size)
                for x, dim in zip(args, dims)
            ]
        results = tuple(batched_type(aval, 0, axis.size) for aval in results)
        outputs = self.bind(*args, callback=callback, results=results, effect=effect, vmap_method=vmap_method, **how)
        return outputs, [0] * len(results)


pure_callback_p, io_callback_p, debug_callback_p = map(_Callback, ("pure_callback", "io_callback", "debug_callback"))


def is_callback(eqn: JaxprEqn) -> bool:
    return isinstance(eqn.primitive, _Callback)


def _call_back(
    primitive: _Callback,
    callback: Callable,
    shapes: Any,
    args: tuple,
    kwargs: dict,
    effect: Any,
    vmap_method: Any = None,
    **params: Any,
) -> Any:
    check_callable(callback, primitive.name)
    structs, out_tree = tree.flatten(shapes)
    for struct in structs:
        if not (hasattr(struct, "shape") and hasattr(struct, "dtype")):
            raise TypeError(
                f"{primitive}: result_shape_dtypes must hold arrays or ShapeDtypeStructs, not {struct!r:.60}."
            )
        if dtypes.permitted(dtypes.as_dtype(struct.dtype)) != struct.dtype:
            raise ValueError(f"{primitive}: a result cannot have dtype {struct.dtype} while 64-bit types are off.")
    function = _PythonFunction(
        Call(primitive.name, callback, args, kwargs), None if primitive is debug_callback_p else out_tree
    )
    operands, function.operands = function.operands, []  # The program must not keep them alive.
    results = tuple(ShapedArray(struct.shape, struct.dtype) for struct in structs)
    return out_tree.unflatten(
        primitive.bind(*operands, callback=function, results=results, effect=effect, vmap_method=vmap_method, **params)
    )


def _calling_device(primitive: _Callback, sharding: Any) -> dict[str, Any]:
    """Returns the parameter for a user's `sharding`, if there is one."""
    if sharding is None:
        return {}
    if (sharding := as_sharding(sharding, f"{primitive}: sharding")).num_devices != 1:
        raise NotImplementedError(f"{primitive}: sharding names the one device that makes the call, unlike {sharding}.")
    return {"device": sharding._devices[0]}


def check_vmap_method(caller: str, vmap_method: str | None) -> None:
    if vmap_method not in _VMAP_METHODS:
        raise ValueError(f"{caller}: vmap_method is one of {_VMAP_METHODS[:-1]}, not {vmap_method!r}.")


def pure_callback(
    callback: Callable,
    result_shape_dtypes: Any,
    *args: Any,
    sharding: Any = None,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """Calls a Python function without side effects, also from compiled code. It may be skipped if its result is unused.

    Args:
        result_shape_dtypes: The pytree that it returns, with a `ShapeDtypeStruct` for each array.
        sharding: Names the one of a compiled program's devices that makes the call, by default its first.
        vmap_method: Under `vmap`, "sequential" (the default) calls it for each element. "expand_dims" calls it once,
            giving unbatched arguments a leading axis of size 1, and "broadcast_all" one of the batch's size.
    """
    check_vmap_method("pure_callback", vmap_method)
    where = _calling_device(pure_callback_p, sharding)
    return _call_back(pure_callback_p, callback, result_shape_dtypes, args, kwargs, None, vmap_method, **where)


def io_callback(
    callback: Callable, result_shape_dtypes: Any, *args: Any, sharding: Any = None, ordered: bool = False, **kwargs: Any
) -> Any:
    """Like `pure_callback`, for side effects: it runs exactly once, and if `ordered`, in program order."""
    where = _calling_device(io_callback_p, sharding)
    return _call_back(io_callback_p, callback, result_shape_dtypes, args, kwargs, _IO[bool(ordered)], **where)


def debug_callback(
    callback: Callable, args: tuple, kwargs: dict[str, Any], ordered: bool, partitioned: bool = False
) -> None:
    _call_back(debug_callback_p, callback, None, args, kwargs, _DEBUG[bool(ordered)], partitioned=bool(partitioned))
