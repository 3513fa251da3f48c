"""Checks inside programs: the one machinery behind `checkify`, `debug_nans`, `debug_infs` and `check_bounds`."""

from mini_jax._core.hooks import hooks
from mini_jax._staged.checks.attachment import Debugger

hooks.debugger = Debugger()
