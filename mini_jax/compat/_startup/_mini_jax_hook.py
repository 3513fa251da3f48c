"""Waits for the first `import jax`, and then turns on mini_jax's alias.

`python -m mini_jax --enable` copies this file into the environment. It runs in every Python there, so it imports
nothing until it is asked for jax. It may outlive mini_jax, or meet another release of it: all that it relies on is
`mini_jax.compat.install()`.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing `typing` takes longer than all the rest.
if TYPE_CHECKING:
    from collections.abc import Mapping
    from importlib.machinery import ModuleSpec
    from importlib.metadata import Distribution
    from types import ModuleType
    from typing import Any

SWITCH = "_mini_jax_switch"  # The name of the environment's copy of this module.


def jax_distributions(context: Any) -> list[Distribution]:
    """Returns a distribution "jax" of jaxlib's version, if it is asked for by name and the real one is absent.

    Tools that list or change the environment, as pip does, do not see it.
    """
    if str(context.name).lower() != "jax" or context.path is not sys.path:
        return []
    from importlib import metadata

    if any(metadata.MetadataPathFinder().find_distributions(context)):
        return []
    jaxlib: Any = next(iter(metadata.distributions(name="jaxlib")), None)
    if jaxlib is None:
        return []
    text = f"Metadata-Version: 2.1\nName: jax\nVersion: {jaxlib.version}\nSummary: mini_jax, under the name jax\n"

    class Aliased(metadata.Distribution):
        def read_text(self, filename: str) -> str | None:
            return text if filename == "METADATA" else None

        def locate_file(self, path: Any) -> Any:
            return jaxlib.locate_file(path)

    return [Aliased()]


class _Waiting:
    """Finds and loads `jax` if mini_jax can be imported, and otherwise leaves it to the other finders."""

    def __init__(self, home: str | None) -> None:
        self.home = home

    def _mini_jax(self) -> ModuleSpec | None:
        from importlib.util import find_spec

        spec = find_spec("mini_jax")
        if spec is None and self.home is not None and self.home not in sys.path:
            sys.path.append(self.home)
            spec = find_spec("mini_jax")
        return spec if spec is not None and spec.origin else None  # Uninstalling can leave an empty folder.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        ours = self._mini_jax() if name == "jax" else None
        if ours is None:
            return None
        loader: Any = self
        return type(ours)(name, loader, origin=ours.origin, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        __import__("mini_jax.compat").compat.install()
        return __import__(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass

    def find_distributions(self, context: Any) -> list[Distribution]:
        found = jax_distributions(context)
        return found if found and self._mini_jax() else []


def is_turned_off(env: Mapping[str, str] = os.environ) -> bool:
    """Whether the user has asked for the real jax in a process with these variables."""
    return env.get("MINI_JAX_ALIAS", "").strip().lower() in ("0", "false", "f", "no", "n", "off")


def wait_for_jax(home: str | None = None) -> None:
    """`home` is a folder that holds mini_jax, in case `sys.path` has none."""
    if not is_turned_off() and not any(isinstance(finder, _Waiting) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Waiting(home))
