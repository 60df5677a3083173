"""A task's environment: its Python, packages, variables and devices."""
