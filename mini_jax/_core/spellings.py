"""Telling when a built-in primitive is bound with JAX's parameters rather than its own, for those that differ."""

from collections.abc import Callable
from typing import Any

Test = Callable[[dict[str, Any]], bool]


def _has(name: str) -> Test:
    return lambda params: name in params


# By a parameter that JAX always passes, and mini_jax never does.
_ONLY_IN_JAX = {
    "accuracy": "cbrt cos erfc exp exp2 expm1 log log1p log2 logistic rsqrt sin sqrt tan tanh",
    "body_nconsts": "while",
    "branches_platforms": "cond",
    "callee": "linear_call",
    "compute_left_eigenvectors": "eig",
    "compute_schur_vectors": "schur",
    "computation": "reduce",
    "const_lengths": "custom_linear_solve",
    "consts": "reduce_window",
    "donated_invars": "jit",
    "ft_in": "scan",
    "input_dtype": "conj",
    "is_max_k": "approx_top_k",
    "is_stable": "top_k",
    "newly_manual_axes": "shard_map",
    "num_res": "custom_lin",
    "out_dtype": "mul",
    "out_sharding": "conv_general_dilated dot_general reduce_max reduce_min reduce_sum rng_bit_generator",
    "result_avals": "io_callback pure_callback",
    "select_prim": "select_and_gather_add select_and_scatter_add",
    "sharding": "broadcast_in_dim convert_element_type iota",
    "dimensions": "reshape",
    "subset_by_index": "eigh svd",
    "update_jaxpr": "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub",
    "version": "composite",
}

IS_JAX_SPELLING: dict[str, Test] = {name: _has(key) for key, names in _ONLY_IN_JAX.items() for name in names.split()}
IS_JAX_SPELLING |= {
    "custom_jvp_call": lambda params: "rule" not in params,
    "custom_vjp_call": lambda params: "rule" not in params,
    "debug_callback": lambda params: "results" not in params,
    "gather": lambda params: "out_sharding" in params or not isinstance(params.get("fill_value"), int | None),
    "slice": lambda params: params.get("strides") is None,
}
