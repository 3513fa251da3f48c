"""Functions written out in arithmetic, which vectorises. XLA's CPU backend calls a C library for each element.

The formulas are used once derivatives have been taken, and need give only the value. Their coefficients are minimax
fits of the function that each comment names.
"""

from mini_jax.lax._vectorised import circular, logarithms, powers, special
