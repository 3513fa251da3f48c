"""jaxlib's linear algebra kernels: LAPACK on the CPU, and cuSOLVER and cuSPARSE on CUDA."""

import functools
import importlib
from typing import Any

from jaxlib import _jax


def _module(name: str) -> Any:
    return importlib.import_module(f"jaxlib.{name}")


@functools.cache
def load_lapack() -> None:
    """Must precede any run of a program that calls LAPACK, which would otherwise crash. It imports SciPy."""
    for name, capsule, version in _module("lapack").registrations()["cpu"]:
        _jax.register_custom_call_target(name, capsule, "cpu", version)
    _module("cpu._lapack").initialize()


@functools.cache
def load_cuda_solvers() -> None:
    """Registers the CUDA plugin's kernels, if it is installed."""
    for module in ("gpu_solver", "gpu_linalg", "gpu_sparse"):
        for name, capsule, version in _module(module).registrations().get("CUDA", ()):
            _module("xla_client").register_custom_call_target(name, capsule, "CUDA", version)


@functools.cache
def load_cuda_hybrids() -> None:
    """Readies the CUDA kernels that hand their work to LAPACK on the host, or to MAGMA."""
    load_cuda_solvers()
    _module("gpu_solver").initialize_hybrid_kernels()
