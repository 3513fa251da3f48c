"""jaxlib's modules and its version."""

import functools

from mini_jax._xla import JAXLIB_RELEASE as version
from mini_jax._xla import JAXLIB_VERSION as version_str
from mini_jax.compat._borrowed import from_jaxlib, names_from_jaxlib
from mini_jax.compat._made_up import make_up_modules

jaxlib_extension_version = from_jaxlib("xla_client", "_version")
make_up_modules(__name__, names_from_jaxlib)
__getattr__ = functools.partial(from_jaxlib, "")
