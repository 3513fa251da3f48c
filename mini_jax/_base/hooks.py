"""Every call from one layer into a later one. The later layer sets its entry as it is imported."""

from collections.abc import Callable
from typing import Any


class _Hooks:
    __slots__ = ("array_namespace", "debugger", "jax_forms", "padded", "run_passes", "view_of")

    array_namespace: str  # The module that arrays name as theirs, which the alias changes.
    debugger: Any  # A `_debug.attachment.Debugger`.
    jax_forms: Callable[[], Any]  # Returns `compat._jaxprs`, which it imports when first asked.
    padded: Callable[..., Any]  # `_passes.padding.padded`
    run_passes: Callable[..., Any]  # `_passes.pipeline.run_passes`
    view_of: Callable[..., Any]  # `_staged.refs.view`, through which a ref is read and written.


hooks = _Hooks()
hooks.array_namespace = "mini_jax.numpy"
