"""Running Python on the hosts of a Pathways cluster, which mini_jax does not support. Orbax imports it."""

from mini_jax.compat._unsupported import unsupported as _unsupported

colocated_python = colocated_cpu_devices = _unsupported("colocated Python", "Use distributed.initialize.")
