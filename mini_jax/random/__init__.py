"""Random numbers from explicit keys.

A sampler is a pure function of its key, so the same key always gives the same numbers, and they are JAX's. Make a key
with `key(seed)`, and get a fresh one for each use from `split` or `fold_in`.

`shape` is that of the whole result, and parameters must broadcast to it; where it may be None, theirs is used.
Where `method="approximate"` permits a small bias, the samples are the exact method's all the same.
"""

from mini_jax.random._choice import *
from mini_jax.random._continuous import *
from mini_jax.random._counts import *
from mini_jax.random._gamma import *
from mini_jax.random._integers import *
from mini_jax.random._keys import *
from mini_jax.random._matrices import *
from mini_jax.random._truncated import *
