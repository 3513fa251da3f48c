"""Devices, processes, meshes, specs and shardings."""
