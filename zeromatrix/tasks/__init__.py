"""Stacks, sessions and tasks: what is to be installed and where it runs."""
