"""The call is checked as text, since nothing here can compile for a TPU."""

import base64
import importlib
import json

import numpy as np
import pytest
from jaxlib.mlir import ir, passmanager
from triton_evaluator import new_context

import mini_jax as jax
from mini_jax import P
from mini_jax._xla import compiler
from mini_jax.experimental import mosaic
from mini_jax.experimental import pallas as pl

TILE = "memref<8x128xf32, #tpu.memory_space<vmem>>"
DOUBLE = f"""
func.func @main(%x: {TILE}, %out: {TILE}) {{
  %0 = arith.constant 0 : index
  %1 = vector.load %x[%0, %0] : {TILE}, vector<8x128xf32>
  %2 = arith.addf %1, %1 : vector<8x128xf32>
  vector.store %2, %out[%0, %0] : {TILE}, vector<8x128xf32>
  return
}}"""
BARRIER = DOUBLE.replace(
    "return", "%3 = tpu.sem_barrier : memref<!tpu.semaphore, #tpu.memory_space<semaphore_mem>>\nreturn"
)
SPARSE = DOUBLE.replace(") {", ") attributes {tpu.core_type = #tpu.core_type<sc_scalar_subcore>} {")
X = jax.ShapeDtypeStruct((8, 128), np.float32)
HBM, VMEM = mosaic.TpuMemorySpace.HBM, mosaic.TpuMemorySpace.VMEM


def text_for_tpu(fun, *args):
    return jax.jit(fun).trace(*args).lower(lowering_platforms=["tpu"]).as_text()


def call_in(fun):
    """Returns the call's attributes, and its configuration."""
    module = compiler.parse(text_for_tpu(fun, X))
    (call,) = [op for op in module.body.operations[0].regions[0].blocks[0] if op.name == "stablehlo.custom_call"]
    return {name: call.attributes[name] for name in call.attributes}, json.loads(
        call.attributes["backend_config"].value
    )


@pytest.mark.parametrize("as_text", [True, False])
def test_the_call_holds_the_module_in_its_stable_form(as_text):
    context = new_context(importlib.import_module("jaxlib.mosaic.python.tpu"))
    module = ir.Module.parse(DOUBLE, context)
    before = str(module)
    attributes, config = call_in(mosaic.as_tpu_kernel(DOUBLE if as_text else module, X))
    assert attributes["call_target_name"].value == "tpu_custom_call" and not attributes["has_side_effect"].value
    context.allow_unregistered_dialects = True
    found = ir.Module.parse(base64.b64decode(config["custom_call_config"].pop("body")), context)
    assert "stable_mosaic" in str(found)
    passmanager.PassManager.parse("builtin.module(mosaic-serde{serialize=false})", context).run(found.operation)
    assert str(found.body.operations[0]) == str(module.body.operations[0]) and str(module) == before
    assert config == {
        "custom_call_config": {
            "serialization_format": 1,
            "needs_layout_passes": True,
            "shape_invariant_numerics": False,
        }
    }


def test_options_reach_the_compiler():
    kernel = mosaic.as_tpu_kernel(
        BARRIER, [X, X], cost_estimate=pl.CostEstimate(1, 2, 3), kernel_name='a "name"', vmem_limit_bytes=100,
        flags={"a": True, "b": 2, "c": 0.5}, allow_input_fusion=[False], input_output_aliases=[(0, 1)], collective_id=0,
        has_side_effects=mosaic.TpuSideEffectType.DATAFLOW_SIDE_EFFECTING, output_memory_spaces=[None, VMEM],
        input_memory_spaces=[HBM], metadata={"layer": "7"}, disable_bounds_checks=True,
    )  # fmt: skip
    attributes, config = call_in(kernel)
    own = config["custom_call_config"]
    assert own["cost_estimate"] == {
        "flops": 1,
        "transcendentals": 2,
        "bytes_accessed": 3,
        "remote_bytes_transferred": 0,
    }
    assert (own["collective_id"], own["allow_input_fusion"], own["disable_bounds_checks"]) == (0, [False], True)
    assert own["output_memory_space_colors"] == [{"color": 1, "shape_index": [1]}]
    assert own["input_memory_space_colors"] == [{"operand_index": 0, "color": 0}]
    assert config["scoped_memory_configs"] == [{"memory_space": 1, "offset": 0, "size": 100}]
    assert [flag["value"] for flag in config["flag_configs"]] == [
        {"boolean_value": True},
        {"integer_value": 2},
        {"double_value": 0.5},
    ]
    assert attributes["kernel_name"].value == 'a "name"' and attributes["has_side_effect"].value
    assert json.loads(attributes["mhlo.frontend_attributes"]["kernel_metadata"].value) == {"layer": "7"}
    assert "output_tuple_indices = [1]" in str(attributes["output_operand_aliases"])


def test_several_devices_need_shard_map():
    kernel, mesh = mosaic.as_tpu_kernel(DOUBLE, X), jax.sharding.Mesh(jax.devices()[:2], "x")
    both = jax.ShapeDtypeStruct((16, 128), np.float32, sharding=jax.NamedSharding(mesh, P("x")))
    assert "tpu_custom_call" in text_for_tpu(jax.shard_map(kernel, mesh=mesh, in_specs=P("x"), out_specs=P("x")), both)
    with pytest.raises(NotImplementedError, match="inside shard_map"):
        text_for_tpu(lambda x: kernel(x[:8]), both)


@pytest.mark.parametrize(
    "module, options, error, message",
    [
        (DOUBLE, {}, NotImplementedError, "only on a TPU"),
        (DOUBLE.replace("%x[%0, %0]", "%x[%0]"), {}, ValueError, "(?s)not a valid Mosaic module.*2 indices"),
        ("a kernel", {}, ValueError, "not a valid Mosaic module"),
        (print, {}, TypeError, "its text, or an ir.Module"),
        (SPARSE, {}, NotImplementedError, "SparseCore"),
        (BARRIER, {}, ValueError, "collective_id"),
        (DOUBLE, {"collective_id": 1}, ValueError, "collective_id"),
        (DOUBLE, {"flags": {"a": "b"}}, TypeError, "the flag a"),
        (DOUBLE, {"cost_estimate": {"time": 1}}, ValueError, "not time"),
        (DOUBLE, {"input_memory_spaces": [HBM, HBM]}, ValueError, "must have 1 entries"),
        (DOUBLE, {"input_output_aliases": [(0, 1)]}, ValueError, "cannot become result 1"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_errors(module, options, error, message):
    with pytest.raises(error, match=message):
        mosaic.as_tpu_kernel(module, X, **options)(np.zeros(X.shape, X.dtype))
