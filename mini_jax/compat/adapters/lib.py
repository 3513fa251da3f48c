"""The version of jaxlib."""

from mini_jax._xla import JAXLIB_VERSION as __version__
