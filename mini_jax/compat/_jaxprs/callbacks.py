"""Callbacks, which JAX's equations hold as functions from arrays to a list of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._core.array import Array, to_array
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import ShapedArray
from mini_jax._staged import callbacks
from mini_jax._staged.callbacks import debug_callback_p, io_callback_p, pure_callback_p
from mini_jax.compat._jaxprs.table import BINDINGS, SPELLINGS, Spelled


class _FlatCallback:
    """The callback of one of our equations, which keeps that equation's parameters."""

    def __init__(self, params: dict[str, Any]) -> None:
        self.params, self.__name__ = params, params["callback"].__name__

    def __call__(self, *args: Any) -> list[Any]:
        return self.params["callback"]([to_array(x)._stored() for x in args], self.params["results"])


@SPELLINGS(pure_callback_p, io_callback_p, debug_callback_p)
def _callback(primitive: Primitive, *args: Any, **params: Any) -> Spelled:
    shown: dict[str, Any] = {"callback": _FlatCallback(params)}
    if primitive is debug_callback_p:
        return Spelled(primitive, args, shown | {"effect": params["effect"], "partitioned": params["partitioned"]})
    shown |= {"result_avals": params["results"], "sharding": params.get("device")}
    if primitive is io_callback_p:
        return Spelled(primitive, args, shown | {"ordered": params["effect"].ordered})
    return Spelled(primitive, args, shown | {"vmap_method": params["vmap_method"]})


@BINDINGS(pure_callback_p, io_callback_p, debug_callback_p)
def _bind_callback(
    primitive: Primitive, *args: Array, callback: Callable, result_avals: Sequence[ShapedArray] = (), **params: Any
) -> list[Array]:
    if isinstance(callback, _FlatCallback):
        method = {"vmap_method": params["vmap_method"]} if primitive is pure_callback_p else {}
        return primitive.bind(*args, **callback.params | method | {"results": tuple(result_avals)})
    if primitive is debug_callback_p:
        effect, partitioned = params["effect"], params["partitioned"]
        return callbacks._call_back(debug_callback_p, callback, [], args, {}, effect, partitioned=partitioned)
    return getattr(callbacks, primitive.name)(callback, list(result_avals), *args, **params)
