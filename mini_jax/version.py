"""mini_jax's version, and the JAX release whose API it offers."""

__version__ = "0.1.0"
__version_info__ = tuple(int(part) for part in __version__.split("."))

_JAX_API_VERSION = "0.10.2"
