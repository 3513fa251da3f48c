"""Options, errors, source lines, the ambient state and small helpers."""
