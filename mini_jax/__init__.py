"""mini_jax: JAX's API on XLA, in a small pure-Python frontend.

Importing it starts no XLA client. The larger subpackages load when they are first used.
"""

import importlib as _importlib
import os as _os
import typing as _typing

from mini_jax import _debug, _moved, _passes, dtypes, errors, lax, numpy, tree, tree_util
from mini_jax._backend.eager import ensure_compile_time_eval
from mini_jax._backend.executable import effects_barrier
from mini_jax._base.config import (
    auto_pcast,
    check_bounds,
    check_tracer_leaks,
    config,
    debug_infs,
    debug_key_reuse,
    debug_nans,
    default_device,
    default_matmul_precision,
    default_prng_impl,
    enable_checks,
    enable_x64,
    explain_cache_misses,
    legacy_prng_key,
    log_compiles,
    no_tracing,
    numpy_dtype_promotion,
    numpy_rank_promotion,
    remove_size_one_mesh_axis_from_type,
    threefry_partitionable,
    transfer_guard,
    transfer_guard_device_to_device,
    transfer_guard_device_to_host,
    transfer_guard_host_to_device,
)
from mini_jax._base.interrupts import recover_from_interrupts as _recover_from_interrupts
from mini_jax._core.array import Array, typeof
from mini_jax._core.dtypes import float0
from mini_jax._core.refs import Ref
from mini_jax._core.shards import (
    Shard,
    make_array_from_process_local_data,
    make_array_from_single_device_arrays,
)
from mini_jax._core.types import ShapeDtypeStruct
from mini_jax._debug.environment import print_environment_info
from mini_jax._debug.leaks import checking_leaks
from mini_jax._debug.live_arrays import live_arrays
from mini_jax._ops.index_parsing import dslice as ds
from mini_jax._ops.transfer import (
    block_until_ready,
    copy_to_host_async,
    device_get,
    device_put,
    make_array_from_callback,
)
from mini_jax._sharding.devices import (
    default_backend,
    device_count,
    devices,
    local_device_count,
    local_devices,
    process_count,
    process_index,
    process_indices,
)
from mini_jax._sharding.mesh import get_abstract_mesh, get_mesh, set_mesh, use_abstract_mesh
from mini_jax._sharding.mesh_layout import make_mesh
from mini_jax._sharding.partition_spec import PartitionSpec as P
from mini_jax._sharding.shardings import NamedSharding
from mini_jax._staged.callbacks import pure_callback
from mini_jax._staged.checkpoint import checkpoint, checkpoint_policies
from mini_jax._staged.custom.custom_jvp import custom_jvp
from mini_jax._staged.custom.custom_vjp import closure_convert, custom_gradient, custom_vjp, fwd_and_bwd
from mini_jax._staged.jit.choices import CompilerEffortLevel, Inline
from mini_jax._staged.jit.dispatch import clear_caches, disable_jit, jit
from mini_jax._staged.jit.inspection import eval_shape, make_jaxpr, named_call, named_scope
from mini_jax._staged.refs import empty_ref, free_ref, freeze, new_ref
from mini_jax._staged.spmd.axis_types import reshard
from mini_jax._staged.spmd.pmap import device_put_replicated, device_put_sharded, pmap
from mini_jax._staged.spmd.shard_map import shard_map, smap
from mini_jax._transforms.derivatives import grad, jvp, linear_transpose, linearize, value_and_grad, vjp
from mini_jax._transforms.jacobians import hessian, jacfwd, jacobian, jacrev
from mini_jax._transforms.vmap import vmap
from mini_jax._xla import Device
from mini_jax.compat import _inert_options
from mini_jax.version import __version__, __version_info__

if _typing.TYPE_CHECKING:  # Editors then complete the names in the lazy modules that programs use most.
    from mini_jax import debug, export, image, nn, profiler, random, scipy, sharding, typing

_recover_from_interrupts()

# JAX's older names.
host_count, host_id, host_ids, remat = process_count, process_index, process_indices, checkpoint

# `core`, `extend`, `interpreters` and the other JAX-shaped adapters live in the last layer.
__path__.append(_os.path.join(__path__[0], "compat", "adapters"))

_LAZY_MODULES = """_src api_util avals pallas core extend interpreters ad
    ad_checkpoint compat custom_batching custom_derivatives debug distributed dlpack example_libraries experimental
    export ffi flatten_util image memory monitoring nn ops profiler random ref scipy sharding stages
    test_util typing""".split()


def __getattr__(name: str) -> _typing.Any:
    if name in _LAZY_MODULES:
        return _importlib.import_module(f"mini_jax.{name}")
    raise AttributeError(f"mini_jax has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_MODULES})
