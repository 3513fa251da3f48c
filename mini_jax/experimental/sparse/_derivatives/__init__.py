"""Sparse Jacobians and Hessians: the pattern is found from the program, coloured, and filled from few products."""
