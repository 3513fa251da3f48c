"""The errors and warnings about sparse arrays that are stored wastefully."""

__all__ = ["CuSparseEfficiencyWarning", "SparseEfficiencyError", "SparseEfficiencyWarning"]


class SparseEfficiencyError(ValueError):
    """A change of layout would store many zeros."""


class SparseEfficiencyWarning(UserWarning):
    """A change of layout stores many zeros."""


class CuSparseEfficiencyWarning(SparseEfficiencyWarning):
    """JAX's warning about cuSPARSE, for programs that filter it. No product here goes through that library."""
