"""JAX's private modules, which published libraries reach for. They are not an API.

Most come from the table in `compat/_private_modules.py`. A file here adds helpers that have no public name.
"""

import sys

from mini_jax.compat._private_modules import Finder, names_from_table

sys.meta_path.append(Finder())
__getattr__ = names_from_table(__name__)
