"""For orbax, which imports it."""
