"""Modules that have no file, and whose names a function supplies."""

import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

Names = Callable[[str], Any]  # A module's `__getattr__`.


class _Finder:
    def __init__(self, package: str, names_of: Callable[[str], Names | None]) -> None:
        self._prefix, self._names_of = f"{package}.", names_of

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(self._prefix) or (names := self._names_of(name.removeprefix(self._prefix))) is None:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, loader_state=names, is_package=True)

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        module = types.ModuleType(spec.name)
        vars(module)["__getattr__"] = spec.loader_state
        return module

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def make_up_modules(package: str, names_of: Callable[[str], Names | None]) -> None:
    """Makes `package.a.b` importable whenever it has no file and `names_of("a.b")` is not None."""
    sys.meta_path.append(_Finder(package, names_of))
