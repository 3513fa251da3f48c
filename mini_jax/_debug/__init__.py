"""Checks, the debugger, printing, progress bars, notebook views, and explanations of leaks and of retracing."""

from mini_jax._base.hooks import hooks
from mini_jax._debug.attachment import Debugger

hooks.debugger = Debugger()
