"""These tests need other libraries and the alias, so only `make test-ecosystem` runs them."""

import os
import sys
import tempfile

from mini_jax.compat._alias import _Alias

collect_ignore_glob = [] if any(isinstance(finder, _Alias) for finder in sys.meta_path) else ["*"]

if not collect_ignore_glob:
    _keras_home = tempfile.TemporaryDirectory()
    os.environ.update(KERAS_BACKEND="jax", KERAS_HOME=_keras_home.name)
    # Importing NetKet would otherwise turn on 64-bit types and set a mesh, for the other libraries' tests too.
    os.environ.update(NETKET_ENABLE_X64="0", NETKET_SHARDING="0")


def pytest_configure(config):
    if not collect_ignore_glob:  # What other libraries deprecate among themselves is not our concern.
        config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning")
