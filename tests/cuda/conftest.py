import pytest

from mini_jax._xla import discovery
from mini_jax.experimental import topologies

collect_ignore_glob = [] if "cuda" in discovery.plugins() else ["test_*.py"]  # `make test-cuda` installs the plugin.


@pytest.fixture(scope="session")
def h100s():
    """Eight H100s, which are only described."""
    return topologies.get_topology_desc("H100:8")
