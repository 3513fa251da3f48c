"""The gradient of a max pool whose windows do not overlap."""

import functools
from typing import Any

from mini_jax._ops.pooling import scatter_by_patches, select_and_scatter_p
from mini_jax._ops.sliding import Window
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node


@FASTER_FORMS.rule(select_and_scatter_p)
def scatter_into_tiles(node: Node) -> Any:
    is_tiling = Window(*[node.params[name] for name in Window._fields]).is_tiling
    return functools.partial(scatter_by_patches, **node.params) if is_tiling else None
