"""Rules for XLA's GPU backend, one family a file."""

from mini_jax._passes.gpu import scattering, sorting
from mini_jax._passes.gpu.tables import FASTER_FORMS
