"""Finding and loading the PJRT plugins for CUDA and TPU, without importing the `jax` package."""

import ctypes
import functools
import importlib
import importlib.util
import os
from pathlib import Path
from typing import Any

from mini_jax._xla import JAXLIB_VERSION, cluster

_CUDA_MAJORS = (13, 12)
_GOOGLE_PCI_VENDOR = "0x1ae0"
_ACCELERATOR_PCI_CLASSES = ("0xff", "0x12")  # Google's network and disk adapters share the vendor id.
_PCI_DEVICES = Path("/sys/bus/pci/devices")
# In dependency order: each library needs only those before it.
_CUDA_LIBRARIES = "cudart nvJitLink nvrtc cublasLt cublas nccl cupti cusparse cusolver cufft cudnn".split()


def _package_folders(name: str) -> list[Path]:
    """Returns where a top-level package is installed, without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def _find_cuda() -> tuple[int, Path] | None:
    for major in _CUDA_MAJORS:
        for folder in _package_folders("jax_plugins"):
            if (library := folder / f"xla_cuda{major}" / "xla_cuda_plugin.so").exists():
                return major, library
    return None


def _find_tpu() -> Path | None:
    if path := os.environ.get("TPU_LIBRARY_PATH"):
        return Path(path)
    libraries = (folder / "libtpu.so" for folder in _package_folders("libtpu"))
    return next((library for library in libraries if library.exists()), None)


def _has_tpu_chips() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _GOOGLE_PCI_VENDOR
        and (device / "class").read_text().startswith(_ACCELERATOR_PCI_CLASSES)
        for device in _PCI_DEVICES.glob("*")
    )


def installed() -> list[str]:
    """Returns the accelerator platforms whose plugins are installed, most preferred first."""
    return [name for name, find in (("tpu", _find_tpu), ("cuda", _find_cuda)) if find()]


@functools.cache
def cuda_toolkit_folder() -> str | None:
    """Returns the wheel folder that holds ptxas and libdevice, if there is one."""
    candidates = (root / name for root in _package_folders("nvidia") for name in ("cu13", "cuda_nvcc"))
    return next((str(folder) for folder in candidates if (folder / "bin").exists()), None)


def _preload_cuda_libraries() -> None:
    """Loads NVIDIA's wheels, which are not on the linker's path."""
    for name in _CUDA_LIBRARIES:
        for root in _package_folders("nvidia"):
            for library in sorted(root.glob(f"*/lib/lib{name}.so.*"))[:1]:
                ctypes.CDLL(str(library))


def _register_cuda_kernels(xla_client: Any, api: Any, major: int) -> None:
    extension = importlib.import_module(f"jax_cuda{major}_plugin.cuda_plugin_extension")
    xla_client.register_custom_type_handler("CUDA", functools.partial(extension.register_custom_type, api))
    xla_client.register_custom_call_handler("CUDA", functools.partial(extension.register_custom_call_target, api))
    for name, handle in extension.ffi_types().items():
        xla_client.register_custom_type(name, handle, platform="CUDA")
    for name, handler in extension.ffi_handlers().items():
        xla_client.register_custom_call_target(name, handler, platform="CUDA", api_version=1)


def _start_cuda(xla_client: Any) -> Any:
    if (found := _find_cuda()) is None:
        raise RuntimeError("its plugin is not installed; install mini_jax with the extra cuda13 or cuda12")
    major, library = found
    plugin_version = importlib.import_module(f"jax_cuda{major}_plugin.version").__version__
    if plugin_version != JAXLIB_VERSION:
        raise RuntimeError(
            f"jax-cuda{major}-plugin is version {plugin_version} but jaxlib is {JAXLIB_VERSION}; "
            "install the same version of both"
        )
    _preload_cuda_libraries()
    api = xla_client.load_pjrt_plugin_dynamically("cuda", str(library))
    _register_cuda_kernels(xla_client, api, major)
    xla_client.initialize_pjrt_plugin("cuda")
    options = {
        **xla_client.generate_pjrt_gpu_plugin_options(),
        **(cluster.current.gpu_options() if cluster.current else {}),
    }
    return xla_client.make_c_api_client("cuda", options, cluster.current and cluster.current.link)


def _start_tpu(xla_client: Any) -> Any:
    if (library := _find_tpu()) is None:
        raise RuntimeError("libtpu is not installed; install mini_jax with the extra tpu")
    # Without chips, libtpu would spend minutes asking a cloud metadata server about them.
    if not _has_tpu_chips():
        raise RuntimeError("this machine has no TPU chips")
    flags = os.environ.get("LIBTPU_INIT_ARGS", "")
    if "xla_tpu_use_enhanced_launch_barrier" not in flags:
        os.environ["LIBTPU_INIT_ARGS"] = f"{flags} --xla_tpu_use_enhanced_launch_barrier=true"
    xla_client.load_pjrt_plugin_dynamically("tpu", str(library))
    xla_client.initialize_pjrt_plugin("tpu")
    return xla_client.make_c_api_client("tpu", {}, cluster.current and cluster.current.link)


def start(platform: str) -> Any:
    """Returns a new client for an accelerator, or raises an error that says why there is none."""
    starters = {"cuda": _start_cuda, "tpu": _start_tpu}
    if platform not in starters:
        raise RuntimeError("it is not a known platform; those are cpu, cuda (or gpu) and tpu")
    return starters[platform](importlib.import_module("jaxlib.xla_client"))
