"""The boundary at which programs take JAX's form, for interpreters and users' traces, and at which they come back.

`hooks.jax_forms` offers the names below to earlier layers. The other modules fill the tables in `table.py`.
"""

from mini_jax.compat._jaxprs import callbacks, collectives, compound, first_order, keys, linalg, refs, staged
from mini_jax.compat._jaxprs.custom import with_subfuns
from mini_jax.compat._jaxprs.programs import evaluate, own, shown, shown_for
from mini_jax.compat._jaxprs.traces import abstract_eval, bind, hand_over

__all__ = [
    "abstract_eval", "bind", "callbacks", "collectives", "compound", "evaluate", "first_order", "hand_over", "keys",
    "linalg", "own", "refs", "shown", "shown_for", "staged", "with_subfuns",
]  # fmt: skip
