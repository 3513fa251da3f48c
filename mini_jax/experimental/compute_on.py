"""Running part of an accelerator's program on its host, on a TPU's sparse cores, or on another stream of a GPU."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

from mini_jax._base.util import like
from mini_jax._core import tree
from mini_jax._ops.transfer import device_put
from mini_jax._sharding.shardings import MemorySpace
from mini_jax.experimental import _annotations

__all__ = ["compute_on", "compute_on2"]

_XLA_NAMES = {"device": "dense", "device_host": "host", "tpu_sparsecore": "sparseoffload"}


def _attributes(compute_type: Any) -> dict[str, str]:
    if not isinstance(compute_type, str):
        raise TypeError(f"compute_on takes a string as its compute_type, not {compute_type!r:.60}.")
    if stream := re.fullmatch(r"gpu_stream:(\w+)", compute_type):
        return {"_xla_stream_annotation": stream[1], "inlineable": "false"}
    if compute_type not in _XLA_NAMES:
        raise ValueError(
            f"compute_on: the type is one of {', '.join(_XLA_NAMES)} or gpu_stream:N, not {compute_type!r}."
        )
    return {"_xla_compute_type": _XLA_NAMES[compute_type]}


def compute_on2(
    f: Callable | None = None, *, compute_type: str, out_memory_spaces: Any, compiler_options: Any = None
) -> Callable:
    """Returns `f` as one call that runs on `compute_type`, and whose results lie in a prefix tree of `memory.Space`s.

    `compiler_options` becomes the call's backend configuration. Without `f`, it returns a decorator.
    """
    attributes = _attributes(compute_type)
    if not all(isinstance(space, MemorySpace) for space in tree.leaves(out_memory_spaces)):
        raise TypeError(f"compute_on: out_memory_spaces holds memory.Space's, unlike {out_memory_spaces!r:.80}.")
    if f is None:
        given = {"out_memory_spaces": out_memory_spaces, "compiler_options": compiler_options}
        return functools.partial(compute_on2, compute_type=compute_type, **given)
    if compiler_options is not None:
        attributes["backend_config"] = json.dumps(compiler_options)
    marked = _annotations.marked_function(f, _annotations.as_marks(attributes), "compute_on")
    return like(f)(lambda *args, **kwargs: device_put(marked(*args, **kwargs), out_memory_spaces))


def compute_on(f: Any = None, *, compute_type: Any = None, **options: Any) -> Any:
    """Given only a compute type, returns a context manager, or decorator, within which operations run there.

    The types are "device", "device_host", "tpu_sparsecore" and "gpu_stream:N". With more, this is `compute_on2`.
    """
    if isinstance(f, str) and compute_type is None:
        f, compute_type = None, f
    if f is None and not options:
        return _annotations.marking(_annotations.as_marks(_attributes(compute_type)))
    return compute_on2(f, compute_type=compute_type, **options)
