"""`run` and `sweep`: compile the cells of a grid, train them in rounds, and save checkpoints."""
