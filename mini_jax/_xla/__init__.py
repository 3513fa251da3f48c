"""The only code that imports jaxlib. Every difference between jaxlib versions ends here."""

import os
import re

# Must precede jaxlib's import, or creating a client logs to stderr.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")

from jaxlib import _jax, version

JAXLIB_VERSION: str = version.__version__
JAXLIB_RELEASE = tuple(int(part) for part in re.findall(r"\d+", JAXLIB_VERSION)[:3])
JAXLIB_SERIES = JAXLIB_RELEASE[:2]

Device = _jax.Device
JaxRuntimeError = _jax.JaxRuntimeError

# A value with a global default and thread-local overrides, which can be part of the dispatcher's key.
Setting = _jax.config.Config
