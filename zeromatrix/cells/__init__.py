"""Step 2: the matrix expanded into stacks, sessions and tasks."""
