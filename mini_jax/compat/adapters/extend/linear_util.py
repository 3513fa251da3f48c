"""The function wrapper that `api_util` and `interpreters.partial_eval` take."""

from mini_jax.compat._wrapped import WrappedFun, wrap_init
