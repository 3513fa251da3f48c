"""Checks inside programs: the one machinery behind `checkify`, `debug_nans`, `debug_infs` and `check_bounds`."""
