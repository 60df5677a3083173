"""Finds a machine's devices, and leases them and its cores."""
