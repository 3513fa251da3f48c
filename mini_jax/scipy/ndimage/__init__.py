"""Filtering arrays of any rank, and sampling them between their elements."""

from mini_jax.scipy.ndimage._filters import *
from mini_jax.scipy.ndimage._interpolation import *
