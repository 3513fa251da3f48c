"""Special functions. All of them are differentiable and batchable; `docs/accuracy.md` has their errors."""

from mini_jax.nn._logsumexp import logsumexp
from mini_jax.scipy.special._bessel import *
from mini_jax.scipy.special._elementary import *
from mini_jax.scipy.special._error import *
from mini_jax.scipy.special._gamma import *
from mini_jax.scipy.special._harmonics import *
from mini_jax.scipy.special._hypergeometric import *
from mini_jax.scipy.special._incomplete import *
from mini_jax.scipy.special._integrals import *
from mini_jax.scipy.special._lambert import *
from mini_jax.scipy.special._spherical_bessel import *
