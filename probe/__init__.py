"""Runs inside a cell's environment, on Python 3.9+. It needs only the standard library, torch and the engine."""
