"""Functions that bring their own rule for a transformation."""
