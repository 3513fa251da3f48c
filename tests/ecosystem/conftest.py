"""These tests need other libraries and the alias, so only `make test-ecosystem` runs them."""

import sys

from mini_jax.compat._alias import _Alias

collect_ignore_glob = [] if any(isinstance(finder, _Alias) for finder in sys.meta_path) else ["*"]


def pytest_configure(config):
    if not collect_ignore_glob:  # What other libraries deprecate among themselves is not our concern.
        config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning")
