"""Sizes that are not known while tracing: those of polymorphic arguments, and those that depend on the data."""
