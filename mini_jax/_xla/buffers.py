"""Moving data to and from device buffers. jaxlib checks none of it, so callers must."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxlib import _hlo, _jax

from mini_jax._xla import JAXLIB_SERIES

_SKIP_CHECKS = (True,) if JAXLIB_SERIES < (0, 11) else ()


def whole_on(device: Any) -> Any:
    """Returns jaxlib's sharding for an array that lies whole on one device."""
    return _jax.GSPMDSharding(_jax.DeviceList((device,)), _hlo.HloSharding.replicate())


def put(aval: Any, value: Any, sharding: Any, device: Any, committed: bool) -> Any:
    """Copies a native-endian NumPy array, or a buffer, of exactly type `aval` to a device."""
    return _jax.batched_device_put(aval, sharding, [value], [device], committed, True, enable_x64=True)


def read(buffer: Any, dtype: np.dtype) -> np.ndarray:
    """Waits for a buffer and returns its contents, as a read-only view where that is possible."""
    if dtype.isbuiltin == 1:
        try:
            return np.asarray(memoryview(buffer)).view(dtype)
        except BufferError:  # It lies on an accelerator, or its computation failed.
            buffer.block_until_ready()
    fetch = getattr(buffer, "_to_np_array_did_copy", None) or buffer._single_device_array_to_np_array_did_copy
    value = fetch()[0]
    value.setflags(write=False)
    return value


def result_handler(aval: Any, sharding: Any, committed: bool) -> Callable:
    """Returns what turns an executable's raw output into a buffer of type `aval`."""
    return _jax.array_result_handler(aval, sharding, committed, *_SKIP_CHECKS)
