"""Primitives that hold a program, and the functions that users reach them through."""
