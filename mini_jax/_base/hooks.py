"""Every call from one layer into a later one. The later layer sets its entry as it is imported."""

from collections.abc import Callable
from typing import Any


class _Hooks:
    __slots__ = ("debugger", "run_passes", "view_of")

    debugger: Any  # A `_debug.attachment.Debugger`.
    run_passes: Callable[..., Any]  # `_passes.pipeline.run_passes`
    view_of: Callable[..., Any]  # `_staged.refs.view`, through which a ref is read and written.


hooks = _Hooks()
