"""The everyday operations of `numpy_versions.py`, under `jit`."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.signal
import jax.scipy.special
import numpy_versions
import timing
from workloads import compiled

if __name__ == "__main__":
    timing.main(numpy_versions.workloads(lambda fun, *xs: compiled(partial(fun, jnp, jax.scipy), *jax.device_put(xs))))
