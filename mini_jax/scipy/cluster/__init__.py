"""Clustering."""

from mini_jax.scipy.cluster import vq
