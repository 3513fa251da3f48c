"""A report on the installation, for bug reports."""

import os
import platform
import sys

import numpy as np

from mini_jax._sharding import devices
from mini_jax._xla import JAXLIB_VERSION
from mini_jax.version import __version__


def print_environment_info(return_string: bool = False) -> str | None:
    """Prints, or returns, the versions, devices and `JAX_*` and `XLA_*` variables in use."""
    report = {
        "mini_jax": __version__,
        "jaxlib": JAXLIB_VERSION,
        "numpy": np.__version__,
        "python": sys.version,
        "platform": platform.platform(),
        "devices": f"{devices.device_count()} of kind {devices.devices()[0].device_kind}",
        "processes": devices.process_count(),
        **{name: value for name, value in sorted(os.environ.items()) if name.startswith(("JAX_", "XLA_"))},
    }
    text = "\n".join(f"{name}: {value}" for name, value in report.items())
    if return_string:
        return text
    print(text)
    return None
