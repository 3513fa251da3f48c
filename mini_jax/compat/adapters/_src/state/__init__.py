"""For flax."""
