"""Utilities that know nothing of stacks or training."""
