"""Listing the arrays that exist. The garbage collector already knows them, so making one costs nothing extra."""

import gc
from typing import Any

from mini_jax._core.array import ArrayImpl
from mini_jax._sharding.devices import local_devices


def live_arrays(platform: Any = None) -> list[ArrayImpl]:
    """Returns the arrays on a platform, by default the default one, that have been neither freed nor deleted."""
    client = local_devices(backend=platform)[0].client
    arrays = [x for x in gc.get_objects() if type(x) is ArrayImpl and hasattr(x, "_keeper")]
    arrays = [x for x in arrays if not x.is_deleted() and next(iter(x.devices())).client is client]
    represented = {id(x._keeper()) for x in arrays if x._keeper and not x._is_keeper()}
    return [x for x in arrays if id(x) not in represented]
