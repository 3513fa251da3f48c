"""Seeing values from inside compiled and transformed code."""

from mini_jax._debug.debugger import breakpoint
from mini_jax._debug.printing import callback, log, print
from mini_jax._debug.visualize import inspect_array_sharding, visualize_array_sharding, visualize_sharding
from mini_jax._staged.callbacks import DebugEffect, OrderedDebugEffect
