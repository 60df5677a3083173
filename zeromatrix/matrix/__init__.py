"""Reads and validates matrix.yaml and the files that it names."""
