"""Functions for neural networks: activations, softmax, attention, and the `initializers`."""

from mini_jax.nn import initializers
from mini_jax.nn._activations import *
from mini_jax.nn._attention import *
from mini_jax.nn._block_scaling import *
from mini_jax.nn._logsumexp import *
from mini_jax.nn._normalization import *
