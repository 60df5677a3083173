"""The axes of `parity`: for each, the simpler runs that should be the same training as the user's own."""
