"""JAX's options for machinery that mini_jax does not have, and `JAX_*` variables that are no option at all."""

import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any

from mini_jax._base import config

# These tune or log, so a program that sets one computes the same without it.
_IGNORED: dict[str, Any] = {
    "jax_accurate_erf_inv": True,
    "jax_accurate_logistic": False,
    "jax_bcoo_cusparse_lowering": False,
    "jax_captured_constants_report_frames": 0,
    "jax_captured_constants_warn_bytes": 2 * 10**9,
    "jax_check_proxy_envs": True,
    "jax_compilation_cache_expect_pgle": False,
    "jax_compilation_cache_include_metadata_in_key": False,
    "jax_cpu_collectives_implementation": "gloo",
    "jax_custom_jvp3": False,
    "jax_custom_vjp3": False,
    "jax_debug_log_modules": "",
    "jax_distributed_debug": False,
    "jax_dump_ir_modes": "stablehlo",
    "jax_dump_ir_to": "",
    "jax_enable_pgle": False,
    "jax_include_full_tracebacks_in_locations": True,
    "jax_log_checkpoint_residuals": False,
    "jax_logging_level": "NOTSET",
    "jax_persistent_cache_enable_xla_caches": "xla_gpu_per_fusion_autotune_cache_dir",
    "jax_pgle_aggregation_percentile": 90,
    "jax_pgle_profiling_runs": 3,
    "jax_pprint_use_color": False,
    "jax_raise_persistent_cache_errors": False,
    "jax_remat3": False,
    "jax_remat_barrier_no_cotangents": False,
    "jax_remove_custom_partitioning_ptr_from_cache_key": False,
    "jax_share_binary_between_hosts": False,
    "jax_softmax_custom_jvp": False,
    "jax_tanh_sech_jvp": False,
    "jax_threefry_gpu_kernel_lowering": False,
    "jax_traceback_in_locations_limit": 100,
    "jax_tracer_error_num_traceback_frames": 5,
    "jax_use_cpp_shard_args": False,
    "jax_use_magma": "auto",
    "jax_use_rgv3": True,
    "jax_use_shardy_partitioner": True,
}
# Any other value would change results or promise a check. Each has its only value, and what to do instead.
_FIXED: dict[str, tuple[Any, str]] = {
    "jax_cuda_visible_devices": ("all", "set CUDA_VISIBLE_DEVICES"),
    "jax_enable_custom_prng": (False, "make typed keys with random.key"),
    "jax_legacy_random_uniform": (True, "make floats from random.bits"),
    "jax_rocm_visible_devices": ("all", "set HIP_VISIBLE_DEVICES"),
}


def _parser_for(default: Any) -> Callable[[Any], Any]:
    if isinstance(default, str):
        return config.optional_text
    return config.boolean if isinstance(default, bool) else config.number(type(default))


def _only(allowed: Any, instead: str) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        if (config.boolean(value) if isinstance(allowed, bool) else str(value).lower()) != allowed:
            raise ValueError(f"in mini_jax it can only be {allowed!r}; {instead} instead")
        return allowed

    return parse


def _warn_of_misspellings() -> None:
    """Other programs have `JAX_*` variables too, so only one that is nearly an option's is reported."""
    known = [name.upper() for name in config.config.values]
    for variable in os.environ:
        if variable.upper().startswith("JAX_") and variable not in known:
            for meant in importlib.import_module("difflib").get_close_matches(variable.upper(), known, 1, 0.9):
                warnings.warn(f"The environment variable {variable} has no effect. Did you mean {meant}?", stacklevel=2)


for _name, _default in _IGNORED.items():
    config.Option(_name, _default, _parser_for(_default), "Has no effect.")
for _name, (_default, _instead) in _FIXED.items():
    config.Option(_name, _default, _only(_default, _instead), f"Can only be {_default!r}; {_instead} instead.")
_warn_of_misspellings()
