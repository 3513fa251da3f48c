"""NVIDIA's real compiler builds every primitive for an H100. Nothing runs, so this says nothing about results."""

import functools

import offloading_cases
import primitive_cases
import pytest
from pallas_kernels import KERNELS

import mini_jax as jax
from mini_jax._xla import JAXLIB_SERIES, compiler
from mini_jax.experimental import pallas as pl

CASES = primitive_cases.all_cases()


def compiled(h100s, fun, *args, **flags):
    """Cases have meshes of CPU devices, so their text is compiled for as many H100s."""
    lowering = jax.jit(fun).trace(*args).lower(lowering_platforms=("cuda",))._lowering
    return compiler.compile_text(lowering.text, tuple(h100s.devices[: lowering.site.size]), flags, (), len(args))


@pytest.mark.parametrize("name", CASES)
def test_every_primitive(name, h100s, x64):
    case, flags = CASES[name], {}
    # Before 0.11, XLA's first choice of tiles fails for some float64 products, and without a GPU it tries no other.
    if JAXLIB_SERIES < (0, 11) and name.startswith(("products", "resampling")):
        flags["xla_gpu_enable_triton_gemm"] = "float64" not in [x.dtype for x in case.args]
    assert "is_scheduled=true" in compiled(h100s, case.fun, *case.args, **flags).hlo_modules()[0].to_string()


@pytest.mark.parametrize("name", KERNELS)
def test_pallas_kernels(name, h100s):
    assert "xla.gpu.triton" in compiled(h100s, *KERNELS[name](pl.pallas_call)).hlo_modules()[0].to_string()


@pytest.mark.parametrize("name", offloading_cases.CASES)
def test_host_memory(name, h100s):
    function, args, kinds, result_kind = offloading_cases.CASES[name]
    device = h100s.devices[0]
    shardings = [jax.sharding.SingleDeviceSharding(device, memory_kind=kind) for kind in kinds]
    structs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x, sharding in zip(args, shardings)]
    step = jax.jit(functools.partial(function, offloading_cases.MOVING), device=device).lower(*structs).compile()
    assert step.runtime_executable().get_output_memory_kinds() == [[result_kind]]
    assert "HostExecute" not in step.as_text() and "_xla_compute_type" not in step.as_text()
    if name.startswith("policy") and "branch" not in name:
        assert step.memory_analysis().host_temp_size_in_bytes > 0
