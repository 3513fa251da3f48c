"""The older way to place the disk cache."""

from mini_jax._base.config import config as _config


def set_cache_dir(path: str) -> None:
    """Sets the option `jax_compilation_cache_dir`."""
    _config.update("jax_compilation_cache_dir", path)


def reset_cache() -> None:
    """Makes changed cache options take effect. Here they always do at once, so nothing is left to do."""
