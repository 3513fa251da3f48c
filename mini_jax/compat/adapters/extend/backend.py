"""XLA's clients."""

from typing import Any as _Any

from mini_jax._sharding import devices as _devices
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
