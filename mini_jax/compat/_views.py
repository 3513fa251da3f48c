"""How mini_jax looks under the alias to code that dispatches on the names of modules and classes."""

import importlib
import importlib.util
import sys
import types
from typing import Any

import mini_jax
from mini_jax._core.array import Array, ArrayImpl
from mini_jax._core.refs import Ref
from mini_jax._xla import JAXLIB_RELEASE

# JAX and jaxlib are released together, and pip has chosen the libraries for that release.
_RELEASE = {"__version__": ".".join(map(str, JAXLIB_RELEASE)), "__version_info__": JAXLIB_RELEASE}

# What searches of `sys.modules` ask of every module, and so must not make a view import anything.
_PROBED = ("__file__", "__cached__", "__warningregistry__", "__wrapped__", "__module__")


class View(types.ModuleType):
    """The module `jax.x`: a namespace of its own with the names of `mini_jax.x`, which it imports on first use.

    As in JAX, replacing one of its functions does not change what the other functions call.
    """

    __slots__ = ("_viewed",)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._viewed: types.ModuleType | None = None

    def _load(self) -> types.ModuleType:
        if self._viewed is None:
            module, own = importlib.import_module(f"mini_{self.__name__}"), super().__dict__
            if self.__name__ in ("jax", "jax.version"):
                own.update(_RELEASE)
            for name, value in list(vars(module).items()):
                is_public = not name.startswith("_") and not isinstance(value, types.ModuleType)
                if is_public or name in ("__file__", "__path__"):
                    own.setdefault(name, value)
            own.update(__doc__=module.__doc__, __package__=(module.__package__ or "").removeprefix("mini_"))
            rename_classes()  # The module may have brought a tracer of its own.
            self._viewed = module
        return self._viewed

    @property
    def __dict__(self) -> dict[str, Any]:
        self._load()
        return super().__dict__

    def __getattr__(self, name: str) -> Any:
        if name in _PROBED and self._viewed is None:
            raise AttributeError(name)
        module = self._load()
        if not isinstance(value := sys.modules.get(f"{self.__name__}.{name}"), View):
            value = getattr(module, name)
        if isinstance(value, types.ModuleType) and value.__name__.startswith("mini_jax.") and is_viewed(value.__name__):
            value = importlib.import_module(value.__name__.removeprefix("mini_"))
        if isinstance(value, View):
            value._load()
        if isinstance(value, View) or (name in vars(module) and not name.startswith("_")):
            setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._load()), *vars(self)})

    def __reduce__(self) -> tuple:
        return restore_module, (self.__name__,)


def is_viewed(name: str) -> bool:
    """Whether a module has a view. Those under `_src` have none, so that what libraries replace there takes effect."""
    return "._" not in name


def restore_module(name: str) -> types.ModuleType:
    """Returns a pickled view, or without the alias the module behind it. Pickles fix its name and parameters."""
    spec = importlib.util.find_spec("jax")
    has_alias = spec is not None and spec.origin == mini_jax.__file__
    return importlib.import_module(name if has_alias else f"mini_{name}")


restore_module.__module__, restore_module.__qualname__ = "mini_jax.compat", "_restore_module"


class _ModuleName(str):
    """The `__module__` of a renamed class. Pickles get the true one, so that they open without the alias too."""

    true: str

    def __reduce__(self) -> tuple:
        return str, (self.true,)


def _rename(cls: type, module: str) -> None:
    if cls.__module__.partition(".")[0] == "mini_jax":
        name = _ModuleName(module)
        name.true, cls.__module__ = cls.__module__, name


def rename_classes() -> None:
    """Gives the classes of arrays, refs and tracers a module under `jax`."""
    _rename(Array, "jax")
    _rename(Ref, "jax")
    pending = Array.__subclasses__()
    for cls in pending:
        _rename(cls, "jax._src.array" if issubclass(cls, ArrayImpl) else "jax._src.core")
        pending += cls.__subclasses__()
