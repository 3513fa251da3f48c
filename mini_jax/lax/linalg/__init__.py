"""Matrix factorisations and solves. Matrices lie along the last two axes, and any others are a batch."""
