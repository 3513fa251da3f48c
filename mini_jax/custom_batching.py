"""Functions with their own rule for `vmap`."""

from mini_jax._staged.custom.custom_vmap import custom_vmap, sequential_vmap
