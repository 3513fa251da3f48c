"""Convolution, detrending and spectral analysis, as in `scipy.signal`."""

from mini_jax.scipy.signal._convolution import *
from mini_jax.scipy.signal._spectral import *
