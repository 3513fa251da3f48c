"""The modules under `jax._src`, which are made up from a table as they are imported.

A private module offers the names of the public modules to which JAX exports from it, in release 0.10.2 or 0.12.2.
"""

import functools
import importlib
import sys
import types
from typing import Any

from mini_jax.compat._made_up import Names

# Each line has private modules and then, in the order of search, where their names are in mini_jax. `.` is the top
# level, `module:name` offers one name alone, and `other=module:name` offers it under another. `pickles` stands for
# the names that only JAX's pickles use. An indented line continues the one before.
_TABLE = """
abstract_arrays                         < extend.core:array_types
ad_checkpoint                           < ad_checkpoint checkpoint_policies .:checkpoint .:remat
                                          extend.core.primitives:remat_p extend.core.primitives:name_p
                                          _staged.checkpoint:saved_residuals
ad_util                                 < interpreters.ad custom_derivatives extend.core.primitives
                                          add_any_p=extend.core.primitives:add_jaxvals_p
api array device_array basearray        < . extend.backend:clear_backends _core.array:ArrayImpl typing pickles
api_util                                < api_util compat._arguments fun_signature=_core.functions:signature_of
avals                                   < avals
buffer_callback                         < experimental.buffer_callback
callback                                < .:pure_callback experimental:io_callback interpreters.mlir
checkify                                < experimental.checkify JaxException=experimental.checkify:ErrorCategory
                                          Out=_core.jaxpr:F
compilation_cache                       < experimental.compilation_cache.compilation_cache
compiler                                < extend.backend .:CompilerEffortLevel
compute_on                              < experimental.compute_on
config                                  < _base.config .
core                                    < extend.core core . sharding api_util:shaped_abstractify
                                          extend.core.primitives compat._tracing compat._equations experimental.hijax
                                          _sharding.mesh_types:ManualAxisType compat._type_queries compat._containers
                                          _core.types:canonicalize_shape get_aval=.:typeof _sds_aval_mapping=.:typeof
custom_batching                         < custom_batching
custom_derivatives                      < custom_derivatives extend.core.primitives
custom_partitioning custom_partitioning_sharding_rule < experimental.custom_partitioning
debugging                               < debug debug_callback=debug:callback debug_print=debug:print
                                          debug_log=debug:log
dispatch                                < interpreters.xla:apply_primitive extend.core.primitives:device_put_p
                                          wait_for_tokens=.:effects_barrier
distributed                             < distributed
dlpack                                  < dlpack
dtypes                                  < dtypes numpy:promote_types numpy:can_cast numpy:isdtype numpy:iinfo lax:dtype
                                          experimental:primal_tangent_dtype
                                          compat._type_queries:is_weakly_typed
                                          to_inexact_dtype=_core.dtypes:to_inexact
                                          to_complex_dtype=_core.dtypes:to_complex
                                          canonicalize_value_handlers=interpreters.xla:canonicalize_dtype_handlers
effects                                 < compat._effects extend.core:no_effects
environment_info                        < .:print_environment_info
errors                                  < errors
execution_options                       < .
executor.executor                       < executor
extend.random                           < extend.random
ffi                                     < ffi
flattree                                < compat._flat_trees
flatten_util                            < flatten_util
hijax                                   < experimental.hijax
image.scale                             < image
indexing state.indexing                 < experimental.pallas
interpreters.ad                         < interpreters.ad extend.core.primitives:custom_lin_p
interpreters.batching                   < interpreters.batching
interpreters.mlir                       < interpreters.mlir
interpreters.partial_eval               < interpreters.partial_eval ad_checkpoint
interpreters.pxla                       < interpreters.pxla extend.backend
interpreters.xla                        < interpreters.xla
lax lax.ann lax.control_flow lax.control_flow.conditionals lax.control_flow.loops lax.control_flow.solves
    lax.convolution lax.exp_log lax.fft lax.lax lax.other lax.parallel lax.scaled_dot lax.slicing lax.special
    lax.trig lax.windowed_reductions    < lax extend.core.primitives
lax.eval_jaxpr                          < extend.core
lax.linalg tpu.linalg.qdwh              < lax.linalg extend.core.primitives
layout                                  < experimental.layout
linear_util                             < extend.linear_util compat._wrapped
mesh named_sharding partition_spec sharding sharding_impls < sharding . interpreters.pxla pickles
                                          compat._jaxprs.staged:UNSPECIFIED compat._jaxprs.staged:UnspecifiedValue
                                          get_concrete_mesh=sharding:get_mesh
mesh_utils                              < experimental.mesh_utils
monitoring                              < monitoring
nn nn.functions ops.special             < nn
nn.initializers                         < nn.initializers _compute_fans=nn.initializers:_fans
numpy numpy.array_constructors numpy.array_creation numpy.index_tricks numpy.indexing numpy.lax_numpy
    numpy.polynomial numpy.reductions numpy.scalar_types numpy.setops numpy.sorting numpy.tensor_contractions
    numpy.ufunc_api numpy.ufuncs numpy.vectorize numpy.window_functions < numpy pickles
                                          _ScalarMeta=numpy._scalar_types:_ScalarType
numpy.einsum                            < numpy _einsum=compat._einsum:contract
                                          _default_poly_einsum_handler=compat._einsum:plan_contractions
numpy.fft                               < numpy.fft
numpy.linalg                            < numpy.linalg pickles
numpy.util                              < compat._promotion numpy
ops.scatter                             < ops
pallas.core pallas.cost_estimate pallas.helpers pallas.pallas_call pallas.primitives pallas.utils < experimental.pallas
pjit                                    < experimental.pjit sharding lax:with_sharding_constraint experimental.layout
                                          extend.core.primitives
pmap                                    < .:pmap
prng random random.core random.prng random.rbg random.threefry2x32 random.threefry4x32 random.philox2x32
    random.philox4x32                   < random extend.random extend.core.primitives pickles
profiler                                < profiler
program_order                           < experimental.overlap
public_test_util                        < test_util
random.stateful_rng                     < experimental.random
scipy.bessel third_party.scipy.special  < scipy.special
scipy.optimize.minimize                 < scipy.optimize
scipy.stats._core scipy.stats.kde       < scipy.stats
shard_alike                             < experimental.shard_alike
shard_map                               < .:shard_map .:smap
source_info_util                        < extend.source_info_util compat._source_info
sourcemap                               < experimental.source_mapper
stages                                  < stages
state state.types                       < ref _core.refs:AbstractRef experimental.hijax
state.discharge                         < experimental.pallas:run_state
state.primitives                        < experimental.pallas:broadcast_to
                                          ref_get=ref:get ref_set=ref:set ref_swap=ref:swap ref_addupdate=ref:addupdate
                                          extend.core.primitives
third_party.scipy.interpolate           < scipy.interpolate
third_party.scipy.linalg                < scipy.linalg
tree                                    < tree
tree_util                               < tree_util
typing                                  < typing .:Array compat._type_queries DType=numpy:dtype
util                                    < compat._containers _core.types:canonicalize_axis
xla_bridge                              < extend.backend . _backends=_xla.clients:_clients
xla_metadata                            < experimental.xla_metadata
"""

SOURCES: dict[str, list[str]] = {
    module: sources.split()
    for modules, sources in (line.split("<") for line in _TABLE.replace("\n ", " ").strip().splitlines())
    for module in modules.split()
}
_PACKAGES = {module.rsplit(".", depth)[0] for module in SOURCES for depth in range(1, module.count(".") + 1)}


def _public(path: str) -> Any:
    """Returns a module or namespace of mini_jax, or None if there is none of that name."""
    name = "mini_jax" if path == "." else f"mini_jax.{path}"
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return vars(sys.modules["mini_jax"]).get(path)


def _sources_of(module: str) -> list[str] | None:
    if module in SOURCES:
        return SOURCES[module]
    if module.partition(".")[0] == "scipy" and "._" not in module and _public(module):  # These mirror the public ones.
        return [module]
    return [] if module in _PACKAGES else None


def _find(module: str, name: str) -> Any:
    if not name.startswith("__"):
        if submodule := _public(f"_src.{module}.{name}".replace("..", ".")):
            return submodule
        for source in _sources_of(module) or ():
            spelling, _, source = source.rpartition("=")
            home, _, only = source.partition(":")
            if home == "pickles":
                found = _public("compat._pickles").find(name)
            elif only:
                found = getattr(_public(home), only, None) if name == (spelling or only) else None
            else:
                found = None if name.startswith("_") else getattr(_public(home), name, None)
            if found is not None and not isinstance(found, types.ModuleType):
                return found
    raise AttributeError(f"`jax` is mini_jax here, which has no {f'jax._src.{module}'.rstrip('.')}.{name}.")


def names_from_table(module_name: str) -> Names:
    """Returns the `__getattr__` of a module under `_src`."""
    return functools.partial(_find, module_name.partition("._src")[2].removeprefix("."))


def names_if_listed(module: str) -> Names | None:
    return None if _sources_of(module) is None else functools.partial(_find, module)
