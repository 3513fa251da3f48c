"""Arranging devices into the grid of a mesh."""

from mini_jax._sharding.mesh_layout import create_device_mesh, create_hybrid_device_mesh, device_kind_handler_dict
