"""Primitives whose rules need only each other, one family a file.

Rules reach other families through this package, as `ops.mul`, so families may depend on each other freely.
Functions here take exact dtypes and normalised parameters; `lax` and `numpy` check and narrow users' arguments.
"""

from mini_jax._ops.arithmetic import *
from mini_jax._ops.comparison import *
from mini_jax._ops.contraction import *
from mini_jax._ops.conversion import *
from mini_jax._ops.creation import *
from mini_jax._ops.reductions import *
from mini_jax._ops.slicing import *
from mini_jax._ops.structural import *
from mini_jax._ops.transcendental import *
from mini_jax._ops.transfer import *


def _gather_modules() -> None:
    import importlib
    import pkgutil

    for found in pkgutil.iter_modules(__path__):
        if True:
            module = importlib.import_module(f"{__name__}.{found.name}")
            globals().update({name: getattr(module, name) for name in getattr(module, "__all__", ())})


_gather_modules()


def __getattr__(name: str):  # type: ignore[no-untyped-def]
    raise AttributeError(name)
