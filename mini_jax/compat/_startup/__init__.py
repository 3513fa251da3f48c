"""What runs as a Python starts, before mini_jax is imported. Children get this folder on their `PYTHONPATH`."""
