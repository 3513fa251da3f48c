"""SciPy's API on arrays. Each submodule loads when it is first used."""

import importlib as _importlib
from typing import Any as _Any

_LAZY_MODULES = "cluster fft integrate interpolate linalg ndimage optimize signal sparse spatial special stats".split()


def __getattr__(name: str) -> _Any:
    if name in _LAZY_MODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"{__name__} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_MODULES})
