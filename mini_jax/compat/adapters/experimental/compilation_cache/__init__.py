"""The older way to place the disk cache."""
