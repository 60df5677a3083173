"""Imports the stack under test, and proves that it runs where the cell says."""
