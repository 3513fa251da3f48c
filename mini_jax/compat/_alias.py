"""The import hook behind the `jax` alias."""

import functools
import importlib
import importlib.util
import pkgutil
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

import mini_jax
from mini_jax import version
from mini_jax._xla import trees

_VIEWED = ("jax", "jax.version")
_API_LEVEL = {
    "__version__": version._JAX_API_VERSION,
    "__version_info__": tuple(map(int, version._JAX_API_VERSION.split("."))),
}

_IN_PICKLES = {"jax.experimental.sparse.bcoo": "mini_jax.experimental.sparse"}


def _pickled_name(module: str, name: str) -> Any:
    if not name.startswith("__"):
        home = pkgutil.resolve_name(_IN_PICKLES[module])
        found = getattr(home, name, None) or importlib.import_module("mini_jax.compat._pickles").find(name)
        if found is not None:
            return found
    raise AttributeError(f"`jax` is mini_jax here, which has no {module}.{name}.")


def _view(name: str, module: types.ModuleType) -> types.ModuleType:
    """Returns a module that is `module` in all but its name and the version it reports, which libraries test."""

    class View(types.ModuleType):
        def __getattr__(self, attribute: str) -> Any:
            if attribute == "version" and module is mini_jax:
                return importlib.import_module("jax.version")
            return getattr(module, attribute)

        def __dir__(self) -> list[str]:
            return dir(module)

    view = View(name, module.__doc__)
    public = {key: value for key, value in vars(module).items() if not key.startswith("_") and key != "version"}
    vars(view).update(public, **_API_LEVEL)
    return view


class _Alias:
    """Finds and loads `jax` and everything under it, so that no such import reaches the real package."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "jax":
            return None
        loader: Any = self
        if name in _IN_PICKLES:
            return ModuleSpec(name, loader, is_package=True)
        if (ours := _spec_of(f"mini_{name}")) is None:
            raise ModuleNotFoundError(f"No module named {name!r}: `jax` is mini_jax here, which lacks it.", name=name)
        return ModuleSpec(name, loader, origin=ours.origin, is_package=ours.submodule_search_locations is not None)

    def create_module(self, spec: ModuleSpec) -> types.ModuleType | None:
        return _view(spec.name, importlib.import_module(f"mini_{spec.name}")) if spec.name in _VIEWED else None

    def exec_module(self, module: types.ModuleType) -> None:
        if module.__name__ in _IN_PICKLES:
            vars(module)["__getattr__"] = functools.partial(_pickled_name, module.__name__)
        elif module.__name__ not in _VIEWED:
            # `import` returns whatever is in `sys.modules` afterwards, so both names get one module object.
            sys.modules[module.__name__] = importlib.import_module(f"mini_{module.__name__}")


def _spec_of(name: str) -> ModuleSpec | None:
    if "._" in name and not name.startswith("mini_jax._src"):  # Our private modules are not JAX's.
        return None
    return sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)


class _InstallWhenUnpickled:
    def __reduce__(self) -> tuple:
        return install, ()


def _extend_to_child_processes() -> None:
    """A spawned child unpickles this data before it imports the main module, or anything else of the user's."""
    spawn: Any = importlib.import_module("multiprocessing.spawn")
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "mini_jax_alias": _InstallWhenUnpickled()}


def install() -> None:
    """Makes `import jax` give mini_jax from now on, here and in `multiprocessing`'s children. Call it first."""
    if any(isinstance(finder, _Alias) for finder in sys.meta_path):
        return
    if sys.modules.get("jax") is not None:
        raise RuntimeError(
            "The real jax is already imported, so mini_jax cannot take its name. Restart Python (in a notebook, "
            "the kernel) and call mini_jax.compat.install() first, or write `import mini_jax` to use both."
        )
    sys.meta_path.insert(0, _Alias())
    sys.modules.setdefault("jaxlib.xla_extension.pytree", trees.MODULE)  # Its name in pickles before JAX 0.6.
    _extend_to_child_processes()
