"""Resampling images, and other arrays, to new sizes."""

from mini_jax.image._resize import *
