"""Starting XLA clients, and choosing among them."""

import functools
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from jaxlib import _jax

from mini_jax._xla import cluster, discovery, forks, plugins

_lock = threading.RLock()
_clients: dict[str, Any] = {}


def _leave_parents_clients() -> None:
    forks.abandon(_clients)
    _clients.clear()


forks.hold(_lock)
forks.in_child(_leave_parents_clients)


def any_started() -> bool:
    return bool(_clients)


def is_ours(client: Any) -> bool:
    return client in _clients.values()


def platform_of(device: Any) -> str:
    """Returns the name under which programs are lowered for a device: cpu, cuda, rocm, tpu or another plugin's."""
    if device.platform == "gpu":
        return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    return device.platform


@functools.cache
def _gpu_platform() -> str:
    return next((name for name in discovery.plugins() if name in ("cuda", "rocm")), "cuda")


def canonical(platform: str) -> str:
    return _gpu_platform() if platform == "gpu" else platform


def get(platform: str, cpu_devices: int | None = None, asynchronous: bool = True) -> Any:
    """Returns a platform's client, starting it on first use."""
    name = canonical(platform)
    with _lock:
        if name not in _clients and name in forks.inherited.values() and (name != "cpu" or cluster.current):
            raise forks.refusal(f"The platform {name!r} was started in the parent process")
        if name == "cpu" and name not in _clients:
            shared = cluster.current.cpu_options() if cluster.current else {}
            with forks.starting_threads():
                client = _jax.get_tfrt_cpu_client(asynchronous=asynchronous, num_devices=cpu_devices, **shared)
            _clients.setdefault(name, client)  # A signal handler may have started one meanwhile.
        elif name not in _clients:
            try:
                _clients[name] = plugins.start(name)
            except Exception as error:
                raise RuntimeError(f"The platform {platform!r} cannot start: {str(error).rstrip('.')}") from error
        return _clients[name]


def choose_default(requested: Sequence[str]) -> str:
    """Returns the first requested platform, all of which must start, or else the best that does."""
    for platform in requested:
        if platform != "cpu":
            try:
                get(platform)
            except RuntimeError as error:
                advice = "It was asked for through JAX_PLATFORMS; set that to cpu to do without it."
                raise RuntimeError(f"{error}. {advice}") from error.__cause__
    if requested:
        return requested[0]
    failures, installed = [], list(discovery.plugins())
    unused = [name for name, has in (("tpu", discovery.has_tpu), ("cuda", discovery.has_nvidia_gpu)) if has()]
    for platform in dict.fromkeys(installed + unused):  # Hardware that lacks its plugin fails, and so is mentioned.
        if platform == "tpu" and platform not in unused:
            failures.append("libtpu is installed, but no TPU chips are listed; JAX_PLATFORMS=tpu tries it all the same")
            continue
        try:
            get(platform)
        except RuntimeError as error:
            if platform == "tpu" and platform in installed:  # Usually another process holds the chips.
                raise RuntimeError(f"{error}. Set JAX_PLATFORMS=cpu to do without the TPU.") from error.__cause__
            failures.append(str(error))
        else:
            return platform
    if failures:
        advice = "Running on the CPU instead; JAX_PLATFORMS=cpu silences this warning."
        warnings.warn(f"{'. '.join(failures)}. {advice}", RuntimeWarning, stacklevel=2)
    return "cpu"
