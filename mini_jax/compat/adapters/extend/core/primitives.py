"""The built-in primitives, to compare an equation's with or to bind. Those of `lax` and `lax.linalg` are here too."""

from mini_jax import lax as _lax
from mini_jax._ops import threefry2x32_p
from mini_jax._ops.pooling import select_and_gather_p as select_and_gather_add_p
from mini_jax._ops.pooling import select_and_scatter_p as select_and_scatter_add_p
from mini_jax._staged.call import fused_p
from mini_jax._staged.callbacks import debug_callback_p, io_callback_p, pure_callback_p
from mini_jax._staged.checkpoint import name_p
from mini_jax._staged.custom.custom_call import custom_jvp_call_p, custom_vjp_call_p
from mini_jax._staged.custom.custom_vjp import custom_lin_p
from mini_jax._staged.custom.solves import linear_call_p, linear_solve_p
from mini_jax._staged.jit.dispatch import jit_p
from mini_jax._staged.spmd.manual import shard_map_p
from mini_jax.compat._jaxprs.collectives import (
    all_gather_p,
    all_to_all_p,
    axis_index_p,
    device_put_p,
    pmax_p,
    pmin_p,
    ppermute_p,
    psum_invariant_p,
    psum_p,
    pvary_p,
    ragged_all_to_all_p,
    reduce_scatter_p,
    reshard_p,
    sharding_constraint_p,
)
from mini_jax.compat._jaxprs.first_order import (
    add_jaxvals_p,
    after_all_p,
    create_token_p,
    empty2_p,
    eq_to_p,
    le_to_p,
    lt_to_p,
    ragged_dot_general_p,
    select_and_scatter_p,
    stage_p,
)
from mini_jax.compat._jaxprs.keys import (
    random_bits_p,
    random_fold_in_p,
    random_gamma_p,
    random_seed_p,
    random_split_p,
    random_unwrap_p,
    random_wrap_p,
)
from mini_jax.compat._jaxprs.linalg import geqrf_p, symmetric_product_p
from mini_jax.compat._jaxprs.refs import addupdate_p, get_p, swap_p
from mini_jax.compat._jaxprs.staged import platform_index_p, remat_p
from mini_jax.compat._jaxprs.traces import call_p, closed_call_p
from mini_jax.lax._approximate_top import approx_top_k_p

add_any_p = add_jaxvals_p
globals().update({k: v for module in (_lax, _lax.linalg) for k, v in vars(module).items() if k.endswith("_p")})
