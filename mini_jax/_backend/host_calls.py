"""How each platform's programs call Python."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._backend.emitter import Emitter, Value
from mini_jax._backend.syntax import TOKEN
from mini_jax._base.util import merge, pick
from mini_jax._core.types import ShapedArray
from mini_jax._sharding.mesh import AbstractMesh
from mini_jax._xla.channels import HostCall

_KERNELS = {"cpu": "python_cpu_callback", "cuda": "python_gpu_callback", "rocm": "python_gpu_callback"}
_FIRST_CHANNEL = 2  # Collectives have 1.
_TO_HOST, _FROM_HOST = 2, 3
_SIGNAL = np.zeros((), np.float32)

Function = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


def call_python(
    emit: Emitter,
    name: str,
    function: Function,
    operands: Sequence[Value],
    out: list[ShapedArray],
    effect: Any,
    partitioned: bool = False,
    device: Any = None,
) -> list[Value]:
    """Writes a call of a function from stored arrays to stored arrays, which must be of exactly the types `out`.

    If `partitioned`, it has no results and each device calls it with its own shards. Otherwise `device` does, by
    default the program's first.
    """
    ordered = effect is not None and effect.ordered
    on_shards = partitioned and emit.module.partitioned and not emit.mesh.are_all_axes_manual
    if on_shards and (ordered or emit.platform == "tpu" or not emit.mesh.empty):
        raise NotImplementedError(
            f"{name}: partitioned=True is not supported with ordered=True, on a TPU, or in a shard_map over only some "
            "axes. Make the call inside a shard_map over all the axes, where each device passes its own block."
        )
    position = 0 if device is None else _position(emit, name, device)
    if emit.platform == "tpu":
        return _by_transfers(emit, function, operands, out, ordered, position)
    if emit.platform not in _KERNELS:
        raise NotImplementedError(
            f"{name}: compiled programs call Python on a CPU, GPU or TPU, not on {emit.platform}."
        )

    def entry(*values: Any) -> tuple:  # The token comes first, as None, and goes back the same way.
        return (*values[:ordered], *function(values[ordered:]))

    config = f"index = {len(emit.module.callbacks)} : ui64"
    emit.module.callbacks.append(entry)
    args, types = [emit.token] * ordered + list(operands), [TOKEN] * ordered + out
    target = ("xla_ffi_partitioned_" if on_shards else "xla_ffi_") + _KERNELS[emit.platform]
    results = emit.custom_call(target, args, types, config, has_side_effect=effect is not None, pinned_to=position)
    if ordered:
        emit.token = results.pop(0)
    return results


def _position(emit: Emitter, name: str, device: Any) -> int:
    """Returns the number that the program has for the device that a callback's `sharding` names."""
    if not emit.mesh.empty:
        raise NotImplementedError(f"{name} takes no sharding inside shard_map, where each device makes its own call.")
    site = emit.module.site
    devices = () if site is None or isinstance(site.mesh, AbstractMesh) else site.home.devices
    if device not in devices:
        raise ValueError(f"{name}: its sharding names {device}, but the program runs on {list(devices)}.")
    return devices.index(device)


def _channel(number: int, direction: int) -> dict[str, Any]:
    names = f'_xla_host_transfer_handler_name = "pjrt_rendezvous", _xla_host_transfer_rendezvous = "{number}"'
    handle = f"#stablehlo.channel_handle<handle = {number}, type = {direction}>"
    return {"channel_handle": handle, "is_host_transfer": True, "mhlo.frontend_attributes": f"{{{names}}}"}


def _by_transfers(
    emit: Emitter, function: Function, operands: Sequence[Value], out: list[ShapedArray], ordered: bool, position: int
) -> list[Value]:
    # Empty arrays cannot travel. Something must, though: a send starts the function, and a receive waits for it.
    goes, returns = [x.aval.size > 0 for x in operands], [aval.size > 0 for aval in out]
    sent = pick(goes, operands) or [emit.constant(_SIGNAL)]
    awaited = pick(returns, out) or [ShapedArray((), _SIGNAL.dtype)]
    blanks = [np.zeros(x.aval.storage.shape, x.aval.storage.dtype) for x in operands if not x.aval.size]

    def entry(*values: np.ndarray) -> tuple:
        return tuple(pick(returns, function(merge(goes, blanks, values))) or [_SIGNAL])

    first = _FIRST_CHANNEL + sum(len(call.sent) + len(call.received) for call in emit.module.callbacks)
    sends = {number: x.aval.storage for number, x in enumerate(sent, first)}
    receives = {number: aval.storage for number, aval in enumerate(awaited, first + len(sent))}
    emit.module.callbacks.append(HostCall(entry, sends, receives))

    def write(inner: Emitter, *values: Value) -> list[Value]:
        (token,), results = [emit.token] if ordered else inner.op("stablehlo.create_token", [], [TOKEN]), []
        for number, value in zip(sends, values):
            (token,) = inner.pinned("stablehlo.send", [value, token], [TOKEN], _channel(number, _TO_HOST), position)
        for number, aval in zip(receives, awaited):
            result, token = inner.pinned(
                "stablehlo.recv", [token], [aval, TOKEN], _channel(number, _FROM_HOST), position
            )
            results.append(result)
        if ordered:
            emit.token = token
        return results

    empties = [emit.zeros(aval) for aval in out if not aval.size]
    return merge(returns, empties, emit.on_each_device(write, sent, awaited))
