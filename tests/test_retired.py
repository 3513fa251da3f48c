"""Names that JAX has removed point to their successors."""

import pytest
from support import run_python

import mini_jax as jax

IMPORTS = [
    "from jax.experimental.maps import xmap",
    "from jax.experimental import maps",
    "from jax.experimental import xmap",
    "import jax.experimental.host_callback",
    "from jax.experimental import host_callback as hcb",
    "from jax.lax import infeed",
    "from jax.lax import outfeed",
]


@pytest.mark.parametrize("statement", IMPORTS)
def test_importing_one(statement):
    with pytest.raises(ImportError, match="retired.*docs/differences.md"):
        exec(statement.replace("jax", "mini_jax"))


def test_importing_one_through_the_alias():
    attempts = "".join(f"try: {statement}\nexcept ImportError as error: print(error)\n" for statement in IMPORTS)
    assert run_python("-m", "mini_jax", code=attempts).stdout.count("docs/differences.md") == len(IMPORTS)


@pytest.mark.parametrize(("module", "name"), [("lax", "infeed"), ("experimental", "host_callback")])
def test_libraries_can_test_for_one(module, name):
    with pytest.raises(AttributeError, match="docs/differences.md"):
        getattr(getattr(jax, module), name)
