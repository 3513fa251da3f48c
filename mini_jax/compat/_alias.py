"""The import hook behind the `jax` alias."""

import importlib
import importlib.util
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

from mini_jax._base import config
from mini_jax._base.hooks import hooks
from mini_jax._xla import trees
from mini_jax.compat._startup import _mini_jax_hook as hook
from mini_jax.compat._views import View, is_viewed, rename_classes

# What JAX's own `import jax` puts in `sys.modules`, where libraries look.
_SUBMODULES = """api_util avals core custom_batching custom_derivatives debug distributed dlpack dtypes errors
    experimental experimental.compilation_cache experimental.compilation_cache.compilation_cache export ffi image
    interpreters interpreters.ad interpreters.batching interpreters.mlir interpreters.partial_eval interpreters.pxla
    interpreters.xla lax lax.linalg lib monitoring nn nn.initializers numpy numpy.fft numpy.linalg ops profiler random
    ref scipy sharding stages tree tree_util typing version""".split()


class _Alias:
    """Finds and loads `jax` and everything under it, so that no such import reaches the real package."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "jax":
            return None
        loader: Any = self
        if (ours := _spec_of(f"mini_{name}")) is None:
            raise ModuleNotFoundError(f"No module named {name!r}: `jax` is mini_jax here, which lacks it.", name=name)
        return ModuleSpec(name, loader, origin=ours.origin, is_package=ours.submodule_search_locations is not None)

    def create_module(self, spec: ModuleSpec) -> View | None:
        return View(spec.name) if is_viewed(spec.name) else None

    def exec_module(self, module: types.ModuleType) -> None:
        if module.__name__ == "jax":
            config.read_environment()  # Programs set `JAX_*` variables just before they import jax.
            self._add_submodules()
        if isinstance(module, View):
            module._load()
        else:  # `import` returns whatever is in `sys.modules` afterwards, so both names get one module object.
            sys.modules[module.__name__] = importlib.import_module(f"mini_{module.__name__}")

    def _add_submodules(self) -> None:
        loader: Any = self
        for name in _SUBMODULES:
            view = View(f"jax.{name}")
            view.__spec__, view.__loader__ = ModuleSpec(view.__name__, loader), loader
            sys.modules.setdefault(view.__name__, view)

    def find_distributions(self, context: Any) -> list[Any]:
        return hook.jax_distributions(context)


def _spec_of(name: str) -> ModuleSpec | None:
    if "._" in name and not name.startswith("mini_jax._src"):  # Our private modules are not JAX's.
        return None
    return sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)


def install() -> None:
    """Makes `import jax` give mini_jax from now on, here and in child processes. Call it first."""
    if any(isinstance(finder, _Alias) for finder in sys.meta_path):
        return
    if sys.modules.get("jax") is not None:
        raise RuntimeError(
            "The real jax is already imported, so mini_jax cannot take its name. Restart Python (in a notebook, "
            "the kernel) and call mini_jax.compat.install() first, or write `import mini_jax` to use both."
        )
    sys.meta_path.insert(0, _Alias())
    sys.modules.setdefault("jaxlib.xla_extension.pytree", trees.MODULE)  # Its name in pickles before JAX 0.6.
    hooks.array_namespace = "jax.numpy"
    rename_classes()
    if hook.SWITCH not in sys.modules or hook.is_turned_off():  # Otherwise the switch serves the children.
        importlib.import_module("mini_jax.compat._children").pass_on(install)
