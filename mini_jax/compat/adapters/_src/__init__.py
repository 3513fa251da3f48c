"""JAX's private modules, which published libraries reach for. They are not an API.

Most come from the table in `compat/_private_modules.py`. A file here adds helpers that have no public name.
"""

from mini_jax.compat._made_up import make_up_modules
from mini_jax.compat._private_modules import names_from_table, names_if_listed

make_up_modules(__name__, names_if_listed)
__getattr__ = names_from_table(__name__)
