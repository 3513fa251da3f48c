"""Finding accelerators' plugins, libraries and hardware by their files. Importing a plugin would import `jax`."""

import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

from mini_jax._xla import JAXLIB_VERSION

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE_PCI_VENDOR = "0x1ae0"  # Google's network and disk adapters share it.
_TPU_PCI_IDS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
_ACCELERATOR_PCI_CLASSES = ("0xff", "0x12")  # For chips newer than that list.
_NVIDIA_DEVICES = ("/dev/nvidiactl", "/dev/nvidia0")
# In dependency order: each library needs only those before it.
_CUDA_LIBRARIES = "cudart nvJitLink nvrtc cublasLt cublas nccl cupti cusparse cusolver cufft nvshmem_host cudnn".split()


class Plugin(NamedTuple):
    library: Path
    release: str = ""  # For a GPU: "cuda12", "rocm7" or the like, after which the package of its kernels is named.

    @property
    def kernels_package(self) -> str:
        return f"jax_{self.release}_plugin"

    def version_conflict(self) -> str | None:
        """Says why a CUDA plugin does not fit jaxlib, if it does not. Other plugins are released separately."""
        if not self.release.startswith("cuda"):
            return None
        name = self.kernels_package.replace("_", "-")
        if not _package_folders(self.kernels_package):
            return f"{name} is not installed; install mini_jax with the extra {self.release}"
        version = importlib.import_module(f"{self.kernels_package}.version").__version__
        if re.findall(r"\d+", version)[:3] == re.findall(r"\d+", JAXLIB_VERSION)[:3]:
            return None
        return f"{name} is version {version} but jaxlib is {JAXLIB_VERSION}; install the same version of both"


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def _in_packages() -> dict[str, Plugin]:
    """Returns the plugins under `jax_plugins`. Of two for CUDA, it is the newer unless only the older fits."""
    found: dict[str, Plugin] = {}
    folders = [folder for root in _package_folders("jax_plugins") for folder in root.glob("*/")]
    for folder in sorted(folders, key=lambda folder: folder.name, reverse=True):
        libraries = sorted(path for path in folder.glob("*") if re.search(r"(plugin|pjrt).*\.(so|dylib)$", path.name))
        name = folder.name.removeprefix("xla_").removesuffix("_plugin").lower()
        platform = name.rstrip("0123456789")
        if libraries and (platform not in found or found[platform].version_conflict()):
            found[platform] = Plugin(libraries[0], name if platform in ("cuda", "rocm") else "")
    return found


def plugins() -> dict[str, Plugin]:
    """Returns the installed plugins by platform, the most preferred first."""
    found = {}
    for entry in filter(str.strip, os.environ.get("PJRT_NAMES_AND_LIBRARY_PATHS", "").split(",")):
        name, _, path = map(str.strip, entry.partition(":"))
        if not (name and path):
            raise RuntimeError(f"PJRT_NAMES_AND_LIBRARY_PATHS lists name:path, separated by commas, but has {entry!r}")
        found[name.lower()] = Plugin(Path(path).expanduser())
    tpu = [path for folder in _package_folders("libtpu") for path in folder.glob("libtpu.so")]
    if library := os.environ.get("TPU_LIBRARY_PATH") or next(iter(tpu), None):
        found.setdefault("tpu", Plugin(Path(library)))
    for platform, plugin in sorted(_in_packages().items(), key=lambda item: (not item[1].release, item[0])):
        found.setdefault(platform, plugin)
    return found


def has_tpu() -> bool:
    def read(device: Path, field: str) -> str:
        try:
            return (device / field).read_text().strip()
        except OSError:  # Sandboxes hide some of these files.
            return ""

    return any(
        read(device, "vendor") == _GOOGLE_PCI_VENDOR
        and (read(device, "class").startswith(_ACCELERATOR_PCI_CLASSES) or read(device, "device") in _TPU_PCI_IDS)
        for device in _PCI_DEVICES.glob("*")
    )


def has_nvidia_gpu() -> bool:
    return any(map(os.path.exists, _NVIDIA_DEVICES))


def _nvidia_folders(release: str) -> list[Path]:
    """Returns the folders of NVIDIA's wheels for one release of CUDA. PyTorch may have installed another beside it."""
    folders = sorted(folder for root in _package_folders("nvidia") for folder in root.glob("*/"))
    if release == "cuda12":  # Later releases keep most of their libraries in one folder that is named after them.
        return [folder for folder in folders if not re.fullmatch(r"cu\d+", folder.name)]
    return [folder for folder in folders if folder.name in (release.replace("cuda", "cu"), "cudnn", "nccl", "nvshmem")]


def cuda_libraries(release: str) -> list[Path]:
    """Returns the libraries in NVIDIA's wheels, which are not on the linker's path, in an order that loads."""
    folders = _nvidia_folders(release)
    matches = ([path for folder in folders for path in folder.glob(f"lib/lib{name}.so.*")] for name in _CUDA_LIBRARIES)
    return [paths[0] for paths in matches if paths]


def cuda_toolkit(release: str) -> str | None:
    """Returns the folder that holds ptxas and libdevice, unless XLA is to look in the usual places."""
    wheels = (str(folder) for folder in _nvidia_folders(release) if (folder / "bin" / "ptxas").exists())
    return os.environ.get("CUDA_ROOT") or next(wheels, None)
