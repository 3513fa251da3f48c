"""XLA's clients."""

from typing import Any as _Any

from mini_jax._base.util import cache_clearers as _cache_clearers
from mini_jax._sharding import devices as _devices
from mini_jax._staged.jit.dispatch import clear_caches as clear_in_memory_compilation_cache
from mini_jax._xla import clients as _clients


def get_backend(platform: str | None = None) -> _Any:
    """Returns the client of a platform, or of the default one. It has `platform` and `platform_version`."""
    return _devices.local_devices(backend=platform)[0].client


def backends() -> dict[str, _Any]:
    """Returns the running clients by platform, after starting the default one."""
    get_backend()
    return dict(_clients._clients)


def get_default_device() -> _Any:
    """Returns the device on which new arrays are made."""
    return _devices.default_placement().device


def register_backend_cache(cache: _Any, for_what: str) -> None:
    """Has `clear_caches` and `clear_backends` call `cache.cache_clear()`. `for_what` only describes it."""
    _cache_clearers.append(cache.cache_clear)


def clear_backends() -> None:
    """Forgets every traced program and executable. The clients keep running, and so arrays stay valid."""
    clear_in_memory_compilation_cache()
