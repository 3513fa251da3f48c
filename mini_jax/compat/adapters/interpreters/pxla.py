"""The mesh of the enclosing `with mesh:` block, as `thread_resources.env.physical_mesh`."""

from mini_jax.compat._thread_resources import thread_resources
