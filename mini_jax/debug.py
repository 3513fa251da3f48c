"""Seeing values from inside compiled and transformed code."""

from mini_jax._staged.callbacks import DebugEffect, OrderedDebugEffect
from mini_jax._staged.debugger import breakpoint
from mini_jax._staged.printing import callback, log, print
from mini_jax._staged.visualize import inspect_array_sharding, visualize_array_sharding, visualize_sharding
