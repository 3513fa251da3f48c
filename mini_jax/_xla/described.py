"""Devices that are only described: a plugin compiles for them, and nothing runs on them."""

from collections.abc import Mapping
from typing import Any

from jaxlib import _jax

from mini_jax._xla import clients, discovery, plugins

# The H100 SXM, from NVIDIA's data sheet and the table of compute capabilities in CUDA's programming guide.
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 81_008 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 1024,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


def h100() -> str:
    """Returns XLA's `GpuTargetConfigProto` as text, for an H100 with the CUDA that the installed plugin is for."""
    plugin, name = discovery.plugins().get("cuda"), "NVIDIA H100 80GB HBM3"
    cuda = "13.0.0" if plugin and plugin.release == "cuda13" else "12.9.0"
    software = dict.fromkeys(("runtime_version", "compile_time_toolkit_version"), cuda)
    software |= {"name": name, "driver_version": "13.0.0", "dnn_version": "9.10.0", "cub_version": "3.1.2"}
    fields = " ".join(f"{field}: {value!r}" for field, value in (_H100 | software).items())
    return (
        f"platform_name: 'CUDA' device_description_str: {name!r} dnn_version_info {{ major: 9 minor: 10 }} "
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }} {fields} }}"
    )


def devices(platform: str, name: str, options: Mapping[str, Any]) -> list[Any]:
    """Returns the devices of a topology, which the platform's plugin reads from a name and options."""
    platform = clients.canonical(platform)
    try:
        plugins.load(platform)
        return _jax.get_default_c_api_topology(platform, name, dict(options))._make_compile_only_devices()
    except RuntimeError as error:
        raise RuntimeError(f"The platform {platform!r} cannot describe these devices: {error}") from error


def is_described(device: Any) -> bool:
    return isinstance(device.client, _jax.CompileOnlyPyClient)


def refusal(device: Any) -> RuntimeError:
    return RuntimeError(
        f"This {device.device_kind} is from get_topology_desc, and only described: nothing can run or lie on it. "
        "Give jit(f).lower a ShapeDtypeStruct with a sharding for each array, and compile the result to inspect it."
    )
