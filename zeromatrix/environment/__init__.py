"""Step 3: the environment of a task: its Python, packages, variables and devices."""
