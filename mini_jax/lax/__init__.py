"""Operations close to XLA's own, with no implicit promotion; and control flow."""

import importlib as _importlib
from typing import Any as _Any

from mini_jax.lax import _vectorised
from mini_jax.lax._branches import *
from mini_jax.lax._collectives import *
from mini_jax.lax._compiler import *
from mini_jax.lax._convolution import *
from mini_jax.lax._creation import *
from mini_jax.lax._dynamic_slices import *
from mini_jax.lax._elementwise import *
from mini_jax.lax._elementwise_primitives import *
from mini_jax.lax._fft import *
from mini_jax.lax._folds import *
from mini_jax.lax._gather_scatter import *
from mini_jax.lax._ieee import *
from mini_jax.lax._loops import *
from mini_jax.lax._polynomial import *
from mini_jax.lax._products import *
from mini_jax.lax._ragged import *
from mini_jax.lax._random import *
from mini_jax.lax._reductions import *
from mini_jax.lax._sorting import *
from mini_jax.lax._special import *
from mini_jax.lax._special_bessel import *
from mini_jax.lax._special_incomplete import *
from mini_jax.lax._structural import *
from mini_jax.lax._tiles import *
from mini_jax.lax._windows import *


def __getattr__(name: str) -> _Any:
    if name == "linalg":
        return _importlib.import_module("mini_jax.lax.linalg")
    if name.endswith("_p") and name in (
        primitives := vars(_importlib.import_module("mini_jax.extend.core.primitives"))
    ):
        return primitives[name]  # Those that only programs in JAX's form hold, such as `psum_p`.
    raise AttributeError(f"mini_jax.lax has no attribute {name!r}")
