"""Native kernels: users' own, and jaxlib's for linear algebra, which are LAPACK, Eigen, cuSOLVER and cuSPARSE."""

import functools
import importlib
import threading
from pathlib import Path
from typing import Any

from jaxlib import _jax

from mini_jax._xla import plugins

SPARSE_PRODUCT = "cpu_csr_sparse_dense_ffi"  # Takes data, indptr, indices and a dense matrix.
_XLA_NAMES = {"cuda": "CUDA", "gpu": "CUDA", "rocm": "ROCM"}
_lapack_due = threading.Event()


def _module(name: str) -> Any:
    return importlib.import_module(f"jaxlib.{name}")


@functools.cache
def _registry() -> Any:
    """Returns jaxlib's tables, which hold a platform's kernels back until it has a handler for them."""
    tables = _module("xla_client")
    tables.register_custom_call_handler("cpu", _jax.register_custom_call_target)
    tables.register_custom_type_handler("cpu", _jax.register_custom_type)
    return tables


def register(name: str, handler: Any, platform: str, api_version: int, **options: Any) -> None:
    _registry().register_custom_call_target(name, handler, _XLA_NAMES.get(platform, platform), api_version, **options)


def register_type(name: str, capsules: Any, platform: str) -> None:
    _registry().register_custom_type(name, capsules, _XLA_NAMES.get(platform, platform))


@functools.cache
def register_batch_partitionable(name: str) -> None:
    _jax.register_custom_call_as_batch_partitionable(name)
    plugins.for_each(functools.partial(_jax.register_custom_call_as_batch_partitionable, name))


def include_folder() -> str:
    return str(Path(_jax.__file__).with_name("include"))


@functools.cache
def _register_lapack() -> None:
    for name, capsule, version in _module("lapack").registrations()["cpu"]:
        _jax.register_custom_call_target(name, capsule, "cpu", version)
    _lapack_due.set()


@functools.cache
def _register_sparse() -> None:
    for name, capsule, version in _module("cpu_sparse").registrations()["cpu"]:
        _jax.register_custom_call_target(name, capsule, "cpu", version)


def is_lapack_due() -> bool:
    return _lapack_due.is_set()


def start_lapack() -> None:
    """Finds the routines behind LAPACK's kernels, if a program has named one. It would crash without them.

    That imports SciPy, which takes as long as a compilation, and so is done during one.
    """
    if is_lapack_due():
        _module("cpu._lapack").initialize()
        _lapack_due.clear()


@functools.cache
def _load_cuda_solvers() -> None:
    """Registers the CUDA plugin's kernels, if it is installed."""
    for module in ("gpu_solver", "gpu_linalg", "gpu_sparse"):
        for name, capsule, version in _module(module).registrations().get("CUDA", ()):
            register(name, capsule, "cuda", version)


def prepare(target: str) -> None:
    """Registers a kernel if it is one of jaxlib's."""
    family = target.partition("_")[0]
    if family == "lapack":
        _register_lapack()
    elif target == SPARSE_PRODUCT:
        _register_sparse()
    elif family in ("cu", "cusolver", "cusparse", "cuhybrid"):
        _load_cuda_solvers()
    if family == "cuhybrid":  # These hand their work to LAPACK on the host, or to MAGMA.
        _module("gpu_solver").initialize_hybrid_kernels()
