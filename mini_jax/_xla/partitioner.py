"""The custom call that XLA's partitioner hands to Python."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jaxlib import _hlo, _jax

from mini_jax._xla import plugins

TARGET = "mini_jax_partitioned"  # The real JAX, which may share the process, has its own.
# From XLA's proposed shardings of the operands and results, to each device's program and the shardings that it needs.
Divider = Callable[[Sequence[Any], Sequence[Any]], tuple[str, list[Any], list[Any]]]
_dividers: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()


def _partition(shapes: Any, shardings: Sequence[Any], result: Any, proposed: Any, key: bytes) -> tuple:
    count = len(result.tuple_shapes()) if result.is_tuple() else 1
    text, ins, outs = _dividers[key](shardings, proposed.tuple_elements() or [proposed] * count)
    return text.encode(), ins, _hlo.HloSharding.tuple_sharding(result, outs) if result.is_tuple() else outs[0]


@functools.cache
def _register() -> None:
    def unchanged(sharding: Any, *rest: Any) -> Any:  # Shardy calls neither of these two.
        return sharding

    def whole(*given: Any) -> Any:
        return _hlo.HloSharding.replicate()

    register = functools.partial(_jax.register_custom_call_partitioner, TARGET, unchanged, _partition, whole, True)
    register()
    plugins.for_each(register)


def offer(divider: Divider) -> str:
    """Returns the configuration of a call that `divider` partitions, which is valid while that is alive."""
    _register()
    _dividers[(key := str(id(divider))).encode()] = divider
    return key
