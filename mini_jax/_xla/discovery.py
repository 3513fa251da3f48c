"""Finding accelerators' plugins, libraries and hardware by their files. Importing a plugin would import `jax`."""

import importlib.util
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from mini_jax._xla import JAXLIB_RELEASE, JAXLIB_VERSION

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE_PCI_VENDOR = "0x1ae0"  # Google's network and disk adapters share it.
_TPU_PCI_IDS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
_ACCELERATOR_PCI_CLASSES = ("0xff", "0x12")  # For chips newer than that list.
_NVIDIA_DEVICES = ("/dev/nvidiactl", "/dev/nvidia0")
# In dependency order: each library needs only those before it.
_CUDA_LIBRARIES = "cudart nvJitLink nvrtc cublasLt cublas nccl cupti cusparse cusolver cufft nvshmem_host cudnn".split()
# The release 0.0.N of libtpu that each jaxlib was built with. The extra `tpu` in pyproject.toml pins such a pair.
_LIBTPU_FOR_JAXLIB = {(0, 10, 2): 42, (0, 11, 2): 48, (0, 12, 1): 53, (0, 12, 2): 55}


def _libtpu_conflict(library: Path) -> str | None:
    """A jaxlib that is not in the table takes what lies between its neighbours' releases."""
    metadata = importlib.import_module("importlib.metadata")
    package = next(iter(metadata.distributions(name="libtpu", path=[str(library.parent.parent)])), None)
    if package is None or not (release := re.match(r"0\.0\.(\d+)", package.version)):
        return None
    oldest = max([n for jaxlib, n in _LIBTPU_FOR_JAXLIB.items() if jaxlib <= JAXLIB_RELEASE], default=0)
    newest = min([n for jaxlib, n in _LIBTPU_FOR_JAXLIB.items() if jaxlib >= JAXLIB_RELEASE], default=math.inf)
    if oldest <= int(release[1]) <= newest:
        return None
    return (
        f"libtpu {package.version} does not fit jaxlib {JAXLIB_VERSION}; install mini_jax with the extra tpu, "
        f"which pins a pair that does, or set TPU_LIBRARY_PATH={library} to use it all the same"
    )


class Plugin(NamedTuple):
    library: Path
    release: str = ""  # For a GPU: "cuda12", "rocm7" or the like, after which the package of its kernels is named.
    is_libtpu_package: bool = False

    @property
    def kernels_package(self) -> str:
        return f"jax_{self.release}_plugin"

    def version_conflict(self) -> str | None:
        """Says why CUDA's plugin or libtpu does not fit jaxlib, if so. Other plugins are released separately."""
        if self.is_libtpu_package:
            return _libtpu_conflict(self.library)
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
    if library := os.environ.get("TPU_LIBRARY_PATH"):
        found.setdefault("tpu", Plugin(Path(library)))
    for packaged in [path for folder in _package_folders("libtpu") for path in folder.glob("libtpu.so")]:
        found.setdefault("tpu", Plugin(packaged, is_libtpu_package=True))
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
