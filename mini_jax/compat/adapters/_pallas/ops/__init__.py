"""The ready-made kernels that come with JAX, which mini_jax lacks. Libraries import them for accelerators."""

import functools as _functools
import importlib as _importlib
from typing import Any as _Any

from mini_jax.compat._made_up import make_up_modules as _make_up_modules
from mini_jax.compat._unsupported import unsupported as _unsupported

_MODULES = """gpu gpu.attention gpu.decode_attention gpu.paged_attention gpu.layer_norm gpu.rms_norm gpu.softmax
    tpu tpu.flash_attention tpu.megablox tpu.megablox.gmm tpu.paged_attention tpu.paged_attention.paged_attention_kernel
    tpu.megablox.common tpu.megablox.ops tpu.paged_attention.quantization_utils tpu.ragged_paged_attention.kernel
    tpu.ragged_paged_attention tpu.splash_attention tpu.splash_attention.splash_attention_kernel
    tpu.splash_attention.splash_attention_mask tpu.splash_attention.splash_attention_mask_info""".split()


@_functools.cache
def _find(module: str, name: str) -> _Any:
    """Any name is a class that cannot be made, so that it serves in annotations and as a base too."""
    if (path := f"{module}.{name}".lstrip(".")) in _MODULES:
        return _importlib.import_module(f"mini_jax.experimental.pallas.ops.{path}")
    if name.startswith("_") or "." not in module:
        raise AttributeError(f"mini_jax has no pallas.ops.{path}.")
    refuse = _unsupported(f"pallas.ops.{path}", "Use nn.dot_product_attention, lax.ragged_dot or a kernel of your own.")
    return type(name, (), {"__new__": refuse})


_make_up_modules(__name__, lambda module: _functools.partial(_find, module) if module in _MODULES else None)
__getattr__ = _functools.partial(_find, "")
