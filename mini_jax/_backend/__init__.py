"""How a program runs: StableHLO text, executables and their caches, and eager evaluation."""
