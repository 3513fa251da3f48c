"""Initializers: functions `(key, shape, dtype=None, out_sharding=None) -> array` that give parameters their first values.

`zeros` and `ones` are initializers; the other functions here return one. Their `dtype` is that initializer's default.
"""

from mini_jax.nn._initializers import *
