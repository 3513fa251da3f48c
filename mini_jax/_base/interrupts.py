"""Keeping a notebook usable after a cell is interrupted.

Every change to the ambient state is undone by a `finally`, but an interrupt can also arrive in the middle of that.
"""

import sys
from typing import Any

from mini_jax._base import config
from mini_jax._base.context import TRACING, state


def _after_cell(result: Any) -> None:
    if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
        vars(state).clear()
        TRACING.set_local(False)
        config.leave_contexts()


def recover_from_interrupts() -> None:
    """Has IPython, if it is running, reset the ambient state after each cell that was interrupted."""
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()) is not None:
        shell.events.register("post_run_cell", _after_cell)
