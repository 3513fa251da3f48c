"""Loading an accelerator's PJRT plugin, and making its client."""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from mini_jax._xla import cluster, discovery

_MISSING = {
    "cuda": "its plugin is not installed; install mini_jax with the extra cuda13 or cuda12",
    "rocm": "its plugin is not installed; install AMD's jax-rocm7-plugin",
    "tpu": "libtpu is not installed; install mini_jax with the extra tpu",
}
_apis: list[Any] = []
_wanting_apis: list[Callable[[Any], None]] = []


def for_each(callback: Callable[[Any], None]) -> None:
    """Calls `callback` with the C API of each plugin, now or once it is loaded. Each has its own copy of XLA."""
    _wanting_apis.append(callback)
    for api in _apis:
        callback(api)


@functools.cache
def cuda_toolkit() -> str | None:
    plugin = discovery.plugins().get("cuda")
    return plugin and discovery.cuda_toolkit(plugin.release)


def _register_gpu_kernels(xla_client: Any, api: Any, platform: str, package: str) -> None:
    extension, name = importlib.import_module(f"{package}.{platform}_plugin_extension"), platform.upper()
    xla_client.register_custom_type_handler(name, functools.partial(extension.register_custom_type, api))
    xla_client.register_custom_call_handler(name, functools.partial(extension.register_custom_call_target, api))
    for type_name, handle in extension.ffi_types().items():
        xla_client.register_custom_type(type_name, handle, platform=name)
    for target, handler in extension.ffi_handlers().items():
        xla_client.register_custom_call_target(target, handler, platform=name, api_version=1)


def _prepare(platform: str, plugin: discovery.Plugin) -> None:
    if conflict := plugin.version_conflict():
        raise RuntimeError(conflict)
    if platform == "cuda":
        for library in discovery.cuda_libraries(plugin.release):
            with contextlib.suppress(OSError):  # If XLA needs it, XLA looks on the linker's path and reports it.
                ctypes.CDLL(str(library))
    elif platform == "tpu":
        if not discovery.has_tpu():  # libtpu would spend minutes asking a cloud metadata server about them.
            os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        flags = os.environ.get("LIBTPU_INIT_ARGS", "")
        if "xla_tpu_use_enhanced_launch_barrier" not in flags:
            os.environ["LIBTPU_INIT_ARGS"] = f"{flags} --xla_tpu_use_enhanced_launch_barrier=true"


def _load(xla_client: Any, platform: str, plugin: discovery.Plugin) -> None:
    _prepare(platform, plugin)
    api = xla_client.load_pjrt_plugin_dynamically(platform, str(plugin.library))
    importlib.import_module("jaxlib._profiler").register_plugin_profiler(api)
    if plugin.release:
        _register_gpu_kernels(xla_client, api, platform, plugin.kernels_package)
    _apis.append(api)
    for callback in _wanting_apis:
        callback(api)


def _client_options(xla_client: Any, platform: str) -> dict[str, Any]:
    if platform not in ("cuda", "rocm"):
        return {}
    options = xla_client.generate_pjrt_gpu_plugin_options() | (cluster.current.gpu_options() if cluster.current else {})
    return options | {"platform_name": "ROCM"} if platform == "rocm" else options


def load(platform: str) -> Any:
    """Readies a platform's plugin, and returns jaxlib's `xla_client`."""
    installed = discovery.plugins()
    if platform not in installed:
        known = ", ".join(dict.fromkeys(["cpu", "gpu", *_MISSING, *installed]))
        raise RuntimeError(_MISSING.get(platform, f"it is not a known platform; those are {known}"))
    xla_client = importlib.import_module("jaxlib.xla_client")
    if not xla_client.pjrt_plugin_loaded(platform):
        _load(xla_client, platform, installed[platform])
    if not xla_client.pjrt_plugin_initialized(platform):
        xla_client.initialize_pjrt_plugin(platform)
    return xla_client


def start(platform: str) -> Any:
    """Returns a client for an accelerator, or raises an error that says why there is none."""
    # A TPU has room for one client, and on a GPU each would reserve most of the memory.
    if (shared := getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {}).get(platform)) is not None:
        return shared
    xla_client, link = load(platform), cluster.current and cluster.current.link
    return xla_client.make_c_api_client(platform, _client_options(xla_client, platform), link)
