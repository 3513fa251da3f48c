"""Callbacks on a TPU, whose programs reach Python by sending arrays to the host and receiving the results."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxlib import _hlo


class HostCall(NamedTuple):
    """`function` runs once every array in `sent` has arrived. Both tables give a stored type for each channel."""

    function: Callable
    sent: dict[int, Any]
    received: dict[int, Any]


def for_client(callbacks: Sequence[Any], client: Any) -> list[Any]:
    """Returns a program's callbacks as `compile_and_load` takes them."""

    def capsule(call: HostCall) -> Any:
        shapes = [[_hlo.Shape.array_shape(x.dtype, x.shape) for x in table.values()] for table in call[1:]]
        serializer = importlib.import_module("pickle").dumps  # Only a remote runtime would use it.
        channels = list(call.sent), list(call.received)
        return client.make_python_callback_from_host_send_and_recv(call.function, *shapes, *channels, serializer)

    return [capsule(each) if isinstance(each, HostCall) else each for each in callbacks]
