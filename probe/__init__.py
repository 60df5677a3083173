"""Runs inside a cell's environment: stdlib, torch and deepspeed only, on Python 3.9+."""
