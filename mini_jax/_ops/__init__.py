"""Primitives whose rules need only each other, one family a file.

Rules reach other families through this package, as `ops.mul`, so families may depend on each other freely.
Functions here take exact dtypes and normalised parameters; `lax` and `numpy` check and narrow users' arguments.
"""

from mini_jax._ops.arithmetic import *
from mini_jax._ops.barriers import *
from mini_jax._ops.collectives import *
from mini_jax._ops.comparison import *
from mini_jax._ops.compound import *
from mini_jax._ops.constraints import *
from mini_jax._ops.contraction import *
from mini_jax._ops.conversion import *
from mini_jax._ops.convolution import *
from mini_jax._ops.creation import *
from mini_jax._ops.cumulative import *
from mini_jax._ops.dynamic_slices import *
from mini_jax._ops.fft import *
from mini_jax._ops.gathering import *
from mini_jax._ops.index_parsing import *
from mini_jax._ops.indexing import *
from mini_jax._ops.layouts import *
from mini_jax._ops.mesh_collectives import *
from mini_jax._ops.pooling import *
from mini_jax._ops.precision import *
from mini_jax._ops.random_bits import *
from mini_jax._ops.raw import *
from mini_jax._ops.reductions import *
from mini_jax._ops.rows import *
from mini_jax._ops.scattering import *
from mini_jax._ops.searching import *
from mini_jax._ops.slicing import *
from mini_jax._ops.sorting import *
from mini_jax._ops.special import *
from mini_jax._ops.structural import *
from mini_jax._ops.transcendental import *
from mini_jax._ops.transfer import *
from mini_jax._ops.windows import *
